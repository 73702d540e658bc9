"""What a pipeline costs on the host: its compile time as micro-batches grow, and its step."""

import functools

import jax
import optax

import ipusim
from benchmarks import harness
from benchmarks.models.gpt import Gpt
from benchmarks.models.layers import random_like

MODEL = Gpt(depth=4, width=64, heads=2, sequence=32)
PIPELINE = {"ipus_per_replica": 4, "pipeline": True}


def prepare(accumulation, **options):
    """A step, and the seconds that its first call takes beyond a later one."""
    jax.clear_caches()
    chosen = ipusim.Options(accumulation=accumulation, **options)
    trainer = ipusim.Trainer(MODEL.loss, optax.sgd(0.1), options=chosen)
    state = trainer.init(random_like(MODEL.params()))
    step = functools.partial(trainer.step, state, random_like(MODEL.batch(4 * accumulation)))
    return step, harness.seconds(step) - harness.seconds(step)


def main():
    plain, plain_seconds = prepare(16)
    pipelined, few = prepare(16, **PIPELINE)
    harness.compare("Step of a 4-stage pipeline", pipelined, "one IPU", plain, 1.5)
    detail = f"{few:.1f} s; one IPU {plain_seconds:.1f} s"
    harness.show("Compiling a 4-stage pipeline", few / plain_seconds, 2.5, "x", detail)
    _, many = prepare(256, **PIPELINE)
    detail = f"{many:.1f} s; 16 micro-batches {few:.1f} s"
    harness.show("Compiling it for 256 micro-batches", many / few, 1.2, "x", detail)


if __name__ == "__main__":
    main()
