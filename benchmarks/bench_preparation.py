"""How the time to trace, prepare and report grows with the size of a training graph."""

import time

import optax

import ipusim
from benchmarks import harness
from benchmarks.models import Gpt

LAYERS = 6
CHOICES = {
    "default options": ipusim.Options(),
    "every memory transform": ipusim.Options(
        recompute="auto",
        batch_serialization=2,
        matmul_serialization=("output_channels", 2),
        accumulation=2,
    ),
}


def prepare_and_report(layers, options):
    """Starts from a new trainer, so that nothing is kept but the planners' caches."""
    model = Gpt(depth=layers, width=64, heads=4, sequence=32, vocabulary=64)
    trainer = ipusim.Trainer(model.loss, optax.adam(1e-3), options=options)
    prepared = trainer.inspect(model.params(), model.batch(8))
    assert prepared.report.cycles
    return prepared


def main():
    # First, while every cache is empty.
    start = time.perf_counter()
    prepared = prepare_and_report(10 * LAYERS, ipusim.Options())
    elapsed = time.perf_counter() - start
    ops = sum(1 for _ in prepared.at("backward").ops())
    harness.show(f"Prepare and report a training graph of {ops:,} ops", elapsed, 20, "s")
    del prepared

    for name, options in CHOICES.items():

        def deep(options=options):
            prepare_and_report(10 * LAYERS, options)

        def shallow(options=options):
            prepare_and_report(LAYERS, options)

        label = f"Prepare and report {10 * LAYERS} layers, {name}"
        harness.compare(label, deep, f"{LAYERS} layers", shallow, limit=10, rounds=3)
        harness.show_growth_of_memory("  the memory that it takes", deep, shallow, 10)


if __name__ == "__main__":
    main()
