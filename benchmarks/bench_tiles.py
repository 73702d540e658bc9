"""What tiled execution costs over fused, and how long one op takes to plan."""

import time

import jax
import numpy as np
import optax
from jax import lax

import ipusim
from benchmarks import harness
from benchmarks.models.gpt import Gpt
from benchmarks.models.layers import random_like
from ipusim._tracing.importer import trace
from ipusim.lowering.tiles.op_plan import Choices
from ipusim.lowering.tiles.planner import plan_op


def tiled_step():
    model = Gpt(depth=2, width=128, heads=4, sequence=64, vocabulary=256)
    params, batch = random_like(model.params()), random_like(model.batch(8))

    def stepper(execution):
        options = ipusim.Options(execution=execution)
        trainer = ipusim.Trainer(model.loss, optax.sgd(0.01), options=options)
        state = trainer.init(params)

        def step():
            nonlocal state
            state, loss = trainer.step(state, batch)
            return state, loss

        return step

    tiled, fused = stepper("tiled"), stepper("fused")
    np.testing.assert_allclose(tiled()[1], fused()[1], rtol=1e-4)
    harness.compare("Transformer step, tiled on 1,472 tiles", tiled, "fused", fused, limit=2)


def halves(*shape):
    return jax.ShapeDtypeStruct(shape, np.float16)


def convolution_and_gradients(x, w):
    y, pull = jax.vjp(lambda x, w: lax.conv(x, w, (2,) * (x.ndim - 2), "SAME"), x, w)
    return pull(y)


def lookup_and_gradient(table, rows):
    found, pull = jax.vjp(lambda table: table[rows], table)
    return pull(found)


def every_sum(x):
    every_other = (range(start, x.ndim, 2) for start in (0, 1))
    return [lax.reduce_sum(x, tuple(axes)) for axes in (*every_other, range(x.ndim))]


# Large and awkward on purpose: prime sizes give the most kinds of tile.
PROBLEMS = {
    "matmul": [
        (lax.dot, halves(4096, 1024), halves(1024, 30522)),
        (lax.batch_matmul, halves(97, 509, 61), halves(97, 61, 509)),
    ],
    "convolution": [
        (convolution_and_gradients, halves(16, 64, 112, 112), halves(128, 64, 3, 3)),
        (convolution_and_gradients, halves(2, 31, 37, 41, 43), halves(61, 31, 3, 5, 7)),
    ],
    "gather or scatter": [
        (lookup_and_gradient, halves(250_007, 1021), jax.ShapeDtypeStruct((65_537,), np.int32)),
    ],
    "reduce": [
        (every_sum, halves(*shape))
        for shape in [(10_007, 10_009), (37, 41, 43, 47, 53), (10**7, 2, 2), (32, 28, 2, 28, 2, 64)]
    ],
}


def planning():
    for name, problems in PROBLEMS.items():
        slowest = 0.0
        for function, *shapes in problems:
            for op in trace(function, *shapes).graph.ops:
                start = time.perf_counter()
                plan_op(op, [None] * len(op.inputs), ipusim.target(), Choices())
                slowest = max(slowest, time.perf_counter() - start)
        harness.show(f"Planning the slowest {name}", slowest, 0.2, "s")


if __name__ == "__main__":
    planning()
    tiled_step()
