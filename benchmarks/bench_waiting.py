"""The wait before a first step or a report, beside plain JAX's, and how it grows."""

import functools
import gc
import statistics
import time

import jax
import jax.numpy as jnp
import optax

import ipusim
from benchmarks import harness
from benchmarks.models import Gpt, layers, workloads

ADAM = optax.adamw(1e-3)
POD = "bow-pod64"


def plain_step(model):
    """A new function each time, so that JAX finds no trace of it."""
    return workloads.optax_step(model.loss, ADAM)


def trainer(model, **options):
    return ipusim.Trainer(model.loss, ADAM, target=POD, options=ipusim.Options(**options))


def pipelined(model, stages, **options):
    chosen = {"accumulation": 2 * stages, "recompute": "pipeline"} | options
    return trainer(model, ipus_per_replica=stages, pipeline=True, **chosen)


def first_calls(*makers, rounds=3):
    """The median seconds of what each returns, with JAX's caches empty."""
    times = [[] for _ in makers]
    for _ in range(rounds):
        for make, own in zip(makers, times, strict=True):
            jax.clear_caches()
            gc.collect()
            own.append(harness.seconds(make()))
    return [statistics.median(each) for each in times]


def show_ratio(name, own, peer_name, peer, limit):
    harness.show(name, own / peer, limit, "x", f"{own:.2f} s; {peer_name} {peer:.2f} s")


def steps():
    model = Gpt(depth=8, width=128, heads=4, sequence=64, vocabulary=256)
    params, batch = layers.random_like(model.params()), layers.random_like(model.batch(32))

    def step_of(chosen):
        return functools.partial(chosen.step, chosen.init(params), batch)

    def on_a_pod():
        return step_of(pipelined(model, 4, replicas=2, shard_optimizer_state=True))

    def in_jax():
        return functools.partial(jax.jit(plain_step(model)), params, ADAM.init(params), batch)

    own, peer = first_calls(on_a_pod, in_jax)
    show_ratio("First step on 2 x 4 pipelined IPUs", own, "jax.jit", peer, 1.5)
    one_ipu = step_of(trainer(model, accumulation=16))
    harness.compare("Its later steps", on_a_pod(), "one IPU", one_ipu, 1.3)


def report(model, stages, **options):
    return pipelined(model, stages, **options).report(model.params(), model.batch(2 * stages))


def reports():
    model = Gpt(depth=48, width=256, heads=4, sequence=128, vocabulary=512)
    params = model.params()
    arguments = params, jax.eval_shape(ADAM.init, params), model.batch(16)
    own, peer = first_calls(
        lambda: lambda: report(model, 8).cycles,
        lambda: lambda: len(jax.make_jaxpr(plain_step(model))(*arguments).eqns),
    )
    show_ratio("Report on 48 pipelined layers", own, "jax.make_jaxpr", peer, 1.5)
    second = harness.seconds(lambda: report(model, 8, recompute="none").cycles)
    show_ratio("A second report, with other options", second, "the first", own, 0.4)


class Stack:
    """Dense layers, one for each stage."""

    def __init__(self, depth):
        self.depth = depth

    def params(self):
        return [layers.dense_params(256, 256, jnp.float32)] * self.depth

    def batch(self, size):
        return jax.ShapeDtypeStruct((8 * size, 256), jnp.float32)

    def loss(self, params, x):
        for layer in params:
            x = jax.nn.gelu(layers.dense(layer, x))
        return jnp.mean(x * x)


def deep_pipelines():
    def transformer(depth):
        return Gpt(depth=depth, width=64, heads=4, sequence=32, vocabulary=64)

    for name, model in (("dense layers", Stack(64)), ("transformer layers", transformer(64))):
        start = time.process_time()
        report(model, 64)
        harness.show(f"Report on 64 stages of {name}", time.process_time() - start, 4, "s")

    few, many = (functools.partial(report, transformer(n), n) for n in (6, 60))
    harness.compare("Ten times the stages: time", many, "6 stages", few, 10, rounds=3)
    harness.show_growth_of_memory("Ten times the stages: memory", many, few, 10)


if __name__ == "__main__":
    steps()
    reports()
    deep_pipelines()
