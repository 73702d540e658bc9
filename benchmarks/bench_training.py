"""Trainer beside hand-written JAX, with and without accumulation."""

import functools

import jax
import jax.numpy as jnp
import optax

import ipusim
from benchmarks.harness import compare
from benchmarks.models import workloads

OPTIMIZER = optax.adamw(1e-3)
PARTS = 4
WORKLOADS = {
    "MLP": workloads.mlp,
    "transformer": workloads.transformer,
    "convolutional": workloads.conv_net,
    "strided convolutional": functools.partial(workloads.conv_net, stride=2),
    "grouped convolutional": functools.partial(workloads.conv_net, groups=4),
    "depthwise convolutional": functools.partial(workloads.conv_net, groups=32),
    "channels-first convolutional": workloads.channels_first_net,
}


def trainer_step(loss_fn, params, batch, **options):
    trainer = ipusim.Trainer(loss_fn, OPTIMIZER, options=ipusim.Options(**options))
    state = trainer.init(params)
    return lambda: trainer.step(state, batch)


def jitted_step(loss_fn, params, batch):
    step, state = jax.jit(workloads.optax_step(loss_fn, OPTIMIZER)), OPTIMIZER.init(params)
    return lambda: step(params, state, batch)


def python_loop(loss_fn, params, batch):
    state, zeros = OPTIMIZER.init(params), jax.tree.map(jnp.zeros_like, params)
    parts = list(zip(*(jnp.split(x, PARTS) for x in batch), strict=True))

    @jax.jit
    def accumulate(total, params, part):
        return jax.tree.map(lambda t, g: t + g / PARTS, total, jax.grad(loss_fn)(params, part))

    @jax.jit
    def update(total, state, params):
        changes, state = OPTIMIZER.update(total, state, params)
        return optax.apply_updates(params, changes), state

    def step():
        total = zeros
        for part in parts:
            total = accumulate(total, params, part)
        return update(total, state, params)

    return step


if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        work = workload()
        if name in ("MLP", "transformer", "convolutional"):
            compare(
                f"Trainer step, {name}", trainer_step(*work), "jax.jit", jitted_step(*work), 1.1
            )
        accumulating = trainer_step(*work, accumulation=PARTS)
        compare(
            f"Accumulation of {PARTS}, {name}", accumulating, "Python loop", python_loop(*work), 1.2
        )
