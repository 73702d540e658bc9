"""PopXL: the time to a first result, and a training step beside the same under `ipusim.jit`."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import ipusim
from benchmarks import harness
from ipusim import popxl
from ipusim.popxl import ops

LEARNING_RATE = 0.01


def one_operator(operator, *shapes):
    ir = popxl.Ir()
    with ir.main_graph:
        y = operator(*(popxl.variable(np.ones(shape)) for shape in shapes))
        ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
    with popxl.Session(ir, "ipu_model") as session:
        session.run()


def first_results():
    """Every session has new shapes, so that no cache serves it."""
    cases = {
        "add": lambda n: one_operator(ops.add, (n, 4), (4,)),
        "matmul": lambda n: one_operator(ops.matmul, (n, 16), (16, 8)),
        "conv": lambda n: one_operator(ops.conv, (1, 4, n, 8), (4, 4, 3, 3)),
    }
    for name, case in cases.items():
        times = [harness.seconds(lambda n=n, case=case: case(n)) for n in range(5, 12)]
        detail = f"the first: {times[0]:.2f} s"
        harness.show(f"popxl: build and run one {name}", statistics.median(times), 0.3, "s", detail)


def popxl_step(weights, x, labels):
    def model(x, weights):
        for w in weights[:-1]:
            x = ops.gelu(x @ w)
        return x @ weights[-1]

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        streams = [popxl.h2d_stream(each.shape, each.dtype) for each in (x, labels)]
        variables = [popxl.variable(w) for w in weights]
        forward = ir.create_graph(model, streams[0].spec, variables)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        call = ops.call_with_info(forward, ops.host_load(streams[0]), variables)
        probabilities = ops.softmax(call.outputs[0], -1)
        loss, slope = ops.nll_loss_with_softmax_grad(probabilities, ops.host_load(streams[1]))
        gradients = ops.call(backward.graph, slope, inputs_dict=backward.inputs_dict(call))
        for variable, gradient in zip(variables, gradients, strict=True):
            ops.scaled_add_(variable, gradient, b=-LEARNING_RATE)
        losses = popxl.d2h_stream((), loss.dtype)
        ops.host_store(losses, loss)
    session = popxl.Session(ir, "ipu_model").__enter__()
    inputs = dict(zip(streams, (x, labels), strict=True))
    return lambda: session.run(inputs)[losses]


def jit_step(weights, x, labels):
    def loss(weights, x, labels):
        for w in weights[:-1]:
            x = jax.nn.gelu(x @ w)
        logs = jax.nn.log_softmax(x @ weights[-1])
        return -jnp.take_along_axis(logs, labels[:, None], 1).mean()

    @ipusim.jit
    def step(weights, x, labels):
        value, gradients = jax.value_and_grad(loss)(weights, x, labels)
        return [w - LEARNING_RATE * g for w, g in zip(weights, gradients, strict=True)], value

    def run():
        nonlocal weights
        weights, value = step(weights, x, labels)
        return np.asarray(value)

    return run


def training_step(batch, widths):
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.05, pair).astype(np.float32) for pair in itertools.pairwise(widths)]
    x = rng.standard_normal((batch, widths[0]), np.float32)
    labels = rng.integers(widths[-1], size=batch, dtype=np.int32)
    ours, peer = popxl_step(weights, x, labels), jit_step(weights, x, labels)
    for _ in range(3):
        np.testing.assert_allclose(ours(), peer(), rtol=1e-4)
    name = f"popxl: training step, batch {batch}, widths {widths}"
    harness.compare(name, ours, "ipusim.jit", peer, 1.15)


if __name__ == "__main__":
    first_results()
    training_step(32, (784, 128, 10))
    training_step(256, (784, 1024, 1024, 10))
