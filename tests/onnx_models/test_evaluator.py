"""The evaluator as the other front ends use it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from ipusim._operators.evaluator import Evaluator, call_operator
from ipusim._operators.registry import operator
from tests.checks import normal
from tests.onnx_models.models import parse


def test_another_domain_runs_and_every_value_and_node_is_seen():
    operator("Triple", domain="local")(lambda node, x: 3 * x)
    graph = parse("g (float[2] x) => (y) { t = local.Triple(x) y = Neg(t) }").graph
    seen = []
    evaluator = Evaluator({"": 18}, around=lambda n: contextlib.nullcontext(seen.append(n.op_type)))
    values = evaluator.evaluate(graph, {"x": jnp.ones(2)})
    assert (values["t"].tolist(), values["y"].tolist()) == ([3, 3], [-3, -3])
    assert seen == ["Triple", "Neg"]


def test_shapes_are_inferred_and_constants_stay_constants():
    evaluator, x = Evaluator({"": 18}), jax.ShapeDtypeStruct((2, 6), "float16")
    (shape,) = evaluator.infer(onnx.helper.make_node("Shape", ["x"], ["s"]), [x])
    (y,) = evaluator.infer(onnx.helper.make_node("Reshape", ["x", "s"], ["y"]), [x, shape[::-1]])
    assert (shape.tolist(), y.shape, y.dtype) == ([2, 6], (6, 2), np.float16)


@pytest.mark.parametrize(
    ("op_type", "others", "attributes"),
    [
        ("LogSoftmax", [], {}),
        ("MaxPool", [], {"kernel_shape": [2, 2], "dilations": [2, 1]}),
        ("AveragePool", [], {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1]}),
        ("ConvTranspose", [normal(2, 1, 2, 2)], {"strides": [2, 1]}),
        ("Resize", [None, np.array([1, 1, 2, 0.7], np.float32)], {"mode": "linear"}),
        ("Attention", [normal(1, 1, 5, 3), normal(1, 1, 5, 3, seed=1)], {"is_causal": 1}),
    ],
)
def test_gradients_match_finite_differences(op_type, others, attributes):
    @jax.jit
    @jax.value_and_grad
    def measure(x):
        return jnp.sin(call_operator(op_type, x, *others, **attributes)).sum()

    x, step = normal(1, 2, 4, 3), normal(1, 2, 4, 3, seed=1) / 1000
    expected = (measure(x + step)[0] - measure(x - step)[0]) / 2
    np.testing.assert_allclose((measure(x)[1] * step).sum(), expected, rtol=0.02, atol=1e-5)
