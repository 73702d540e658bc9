import numpy as np
import pytest

from tests.checks import normal
from tests.onnx_models.models import assert_matches_runtime, parse

IMAGE = normal(2, 3, 5, 5)
STATISTICS = {name: normal(4, seed=n) for n, name in enumerate(("scale", "shift", "mean", "bias"))}


def ops(loaded):
    return list(loaded.inspect().at("backward").ops())


@pytest.mark.parametrize(("outputs", "folded"), [("y", True), ("y, c", False)])
def test_a_batch_norm_folds_into_a_convolution_that_nothing_else_reads(outputs, folded):
    kernel = normal(4, 3, 2, 2)
    model = parse(
        f"""g (float[2,3,5,5] x) => ({outputs}) {{
            c = Conv(x, kernel, bias)
            y = BatchNormalization(c, scale, shift, mean, variance)
        }}""",
        kernel=kernel,
        variance=np.abs(normal(4)),
        **STATISTICS,
    )
    loaded = assert_matches_runtime(model, {"x": IMAGE})
    assert ("rsqrt" not in {op.kind for op in ops(loaded)}) == folded
    assert "kernel: float32[2,2,3,4]" in loaded.ir()
    np.testing.assert_array_equal(loaded.weights["kernel"], kernel)
    assert set(loaded.weights) == {"kernel", "bias", "scale", "shift"}


def test_a_weight_that_two_nodes_read_keeps_its_layout():
    model = parse(
        "g (float[2,3,5,5] x) => (y, z) { y = Conv(x, k) t = Transpose(k) z = Neg(t) }",
        k=normal(4, 3, 2, 2),
    )
    assert "k: float32[4,3,2,2]" in assert_matches_runtime(model, {"x": IMAGE}).ir()


@pytest.mark.parametrize(
    ("opset", "axis", "reordered"), [(11, 2, True), (11, 1, False), (13, 1, False)]
)
def test_attention_divides_its_result_and_not_its_scores(opset, axis, reordered):
    model = parse(
        f"""g (float[2,6,3] q, float[2,3,6] k, float[2,6,3] v, float[6] mask) => (y) {{
            s = MatMul(q, k)
            scaled = Div(s, root)
            masked = Add(scaled, mask)
            p = Softmax <axis = {axis}> (masked)
            y = MatMul(p, v)
        }}""",
        opset,
        root=np.float32(1.7),
    )
    inputs = {"q": normal(2, 6, 3), "k": normal(2, 3, 6), "v": normal(2, 6, 3, seed=1)}
    mask = np.array([0, 0, 0, 0, -np.inf, -1e9], np.float32)
    loaded = assert_matches_runtime(model, {**inputs, "mask": mask})
    divided = {op.output.shape for op in ops(loaded) if op.kind == "div"}
    assert (divided == {(2, 6, 3)}) == reordered
