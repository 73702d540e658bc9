"""Short ways to run PopXL programs."""

import jax
import numpy as np

from ipusim import popxl
from ipusim.popxl import ops

VERIFIED = {"verify_passes": True, "when_out_of_memory": "ignore"}


def session(ir, device="ipu_model", **arguments):
    return popxl.Session(ir, device, options=VERIFIED, **arguments)


def stored(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def evaluate(build, replicas=1):
    """The values of the tree of tensors that `build` returns, with its ops in sequence."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        streams = jax.tree.map(stored, build())
    with session(ir) as running:
        return jax.tree.map(running.run().get, streams)


def gradients(function, operands, seed, required=None):
    """The result of `function`, and the gradients of some operands, through `autodiff`."""
    graph = popxl.gir().create_graph(lambda *xs: function(*xs), *operands)
    wanted = None if required is None else [graph.inputs[n] for n in required]
    info = popxl.transforms.autodiff(graph, graph.outputs[:1], wanted)
    site = ops.call_with_info(graph, *operands)
    y = site.outputs[0]
    dy = popxl.constant(
        np.broadcast_to(seed(y.shape) if callable(seed) else seed, y.shape), y.dtype
    )
    return y, ops.call(info.graph, dy, inputs_dict=info.inputs_dict(site))


def per_replica(rows):
    """A variable with another value on each replica."""
    return popxl.variable(rows, replica_grouping=popxl.gir().replica_grouping(group_size=1))


def assert_same(actual, expected, tolerance=1e-5):
    """Equal shapes, close values, and the type that PopXL would hold `expected` in."""
    expected = popxl.utils.to_numpy(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
