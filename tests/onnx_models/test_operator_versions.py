"""Each version of an operator against ONNX Runtime. ONNX's own suite has mostly the newest."""

import numpy as np
import onnx
import pytest

from tests.checks import normal
from tests.onnx_models.models import Call, assert_matches_runtime, load, model_of

X, Y, ROW = normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(4, seed=2)
IMAGE, MATRIX, CHANNEL = normal(2, 4, 5, 6), normal(3, 4), normal(4, seed=3)
POSITIVE = np.abs(X) + 0.1
WHOLE = np.array([[7, -7, 3, 0], [-8, 9, -1, 5]])
DIVISORS = np.array([2, 2, -2, -3])
PICKS = np.array([[2, 0, 1, 1], [0, 1, 2, 0]])
BYTES = np.random.default_rng(0).integers(0, 255, (2, 4, 5, 6), np.uint8)
STEPS, LENGTHS = normal(5, 3, 2), np.array([5, 2, 0], np.int32)
REGIONS = np.array([[0.5, 0.2, 4.0, 3.5], [1, 1, 2, 4.9]], np.float32)
SCALE, ZERO = np.float32(0.05), np.uint8(120)


def recurrent(op_type, gates, *more, **attributes):
    w, r, b = normal(2, 4 * gates, 2), normal(2, 4 * gates, 4), normal(2, 8 * gates)
    attributes = {"hidden_size": 4, "direction": "bidirectional", "outputs": 2, **attributes}
    return Call(op_type, STEPS, w, r / 2, b, LENGTHS, normal(2, 3, 4), *more, **attributes)


UNARY = "Abs Atan Ceil Cos Elu Exp Floor HardSigmoid Identity LeakyRelu Neg Reciprocal Relu Selu"
UNARY += " Sigmoid Sin Softplus Softsign Tan Tanh Shape Size Transpose Flatten Softmax LogSoftmax"
UNARY += " Hardmax ArgMax ArgMin Dropout GlobalAveragePool GlobalMaxPool LpNormalization"
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]

# From which opset, up to but not including which, the call is well formed.
CALLS = [
    *[(7, 22, Call(name, X)) for name in UNARY.split()],
    *[(9, 22, Call(name, X)) for name in ("Asinh", "Cosh", "Erf", "IsNaN", "Shrink", "Sign")],
    *[(7, 22, Call(name, POSITIVE)) for name in ("Log", "Sqrt")],
    *[(7, 22, Call(name, POSITIVE, ROW)) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Less")],
    *[(7, 22, Call(name, X, Y, POSITIVE)) for name in ("Max", "Min", "Sum", "Mean")],
    *[(7, 22, Call(name, X > 0, ROW > 0)) for name in ("And", "Or", "Xor", "Equal")],
    *[(7, 18, Call(f"Reduce{name}", POSITIVE, axes=[0, 2], keepdims=0)) for name in REDUCTIONS],
    *[(18, 22, Call(f"Reduce{name}", POSITIVE, [-1])) for name in REDUCTIONS],
    *[(7, 22, Call(name, X, axis=0)) for name in ("Softmax", "LogSoftmax", "Hardmax", "Flatten")],
    (7, 13, Call("ReduceSum", X, axes=[1])),
    (13, 22, Call("ReduceSum", X, None, noop_with_empty_axes=1)),
    (7, 18, Call("ReduceMean", WHOLE.astype(np.int32), axes=[1])),
    (7, 22, Call("Div", WHOLE, DIVISORS)),
    (10, 22, Call("Mod", WHOLE, DIVISORS)),
    (10, 22, Call("Mod", X, ROW, fmod=1)),
    (12, 22, Call("Pow", WHOLE, np.abs(DIVISORS))),
    (12, 22, Call("Pow", X, 3)),
    (7, 22, Call("PRelu", X, ROW)),
    (7, 22, Call("Cast", X * 3, to=onnx.TensorProto.INT64)),
    (7, 11, Call("Clip", X, min=-0.5)),
    (11, 22, Call("Clip", X, None, 0.5)),
    (12, 22, Call("Clip", WHOLE, 0, 2**63 - 1)),
    (7, 22, Call("Reshape", X, [0, -1])),
    (7, 22, Call("Concat", X, Y, axis=1)),
    (7, 22, Call("Tile", X, [1, 2, 2])),
    (8, 22, Call("Expand", ROW, [2, 1, 1])),
    (7, 13, Call("Squeeze", X[:1, :, :1], axes=[2])),
    (7, 22, Call("Squeeze", X[:1, :, :1])),
    (7, 13, Call("Unsqueeze", X, axes=[0, 4])),
    (13, 22, Call("Unsqueeze", X, [-1, 1])),
    (7, 13, Call("Split", X, axis=2, split=[1, 3], outputs=2)),
    (7, 18, Call("Split", X, outputs=2)),
    (18, 22, Call("Split", X, axis=1, num_outputs=2, outputs=2)),
    (7, 10, Call("Slice", X, starts=[1, -3], ends=[2**63 - 1, -1], axes=[1, 2])),
    (10, 22, Call("Slice", X, [-1, -9], [-(2**63), -9], [2, 1], [-2, -1])),
    (7, 11, Call("Pad", X, pads=[0, 1, -1, 0, 2, 1], value=1.5)),
    (7, 11, Call("Pad", X, pads=[0, 1, 2, 0, 2, 1], mode="reflect")),
    (11, 22, Call("Pad", X, [0, 1, 2, 0, -1, 1], mode="edge")),
    (7, 22, Call("Gather", X, PICKS, axis=1)),
    (11, 22, Call("GatherElements", MATRIX, PICKS - 3)),
    (11, 22, Call("GatherND", X, np.array([[1, -1], [0, 2]]))),
    (9, 11, Call("Scatter", MATRIX, PICKS, X[0, :2])),
    (11, 22, Call("ScatterElements", MATRIX, PICKS, X[0, :2])),
    (16, 22, Call("ScatterND", MATRIX, np.array([[1], [1]]), X[0, :2], reduction="mul")),
    (9, 22, Call("OneHot", PICKS, 3, [0.5, 2.0], axis=1)),
    (9, 22, Call("Where", X > 0, Y, ROW)),
    (7, 10, Call("TopK", X, k=2, axis=1, outputs=2)),
    (10, 22, Call("TopK", X.round(), [3], outputs=2)),
    (11, 22, Call("TopK", WHOLE, [2], largest=0, outputs=2)),
    (11, 22, Call("CumSum", X, 1, exclusive=1, reverse=1)),
    (11, 22, Call("Range", 10, 1, -4)),
    (10, 22, Call("ReverseSequence", STEPS, np.array([5, 2, 1]))),
    (7, 22, Call("DepthToSpace", IMAGE, blocksize=2)),
    (7, 22, Call("SpaceToDepth", IMAGE[:, :, :4], blocksize=2)),
    (7, 22, Call("MatMul", X, ROW)),
    (7, 22, Call("Gemm", MATRIX, MATRIX, ROW, transA=1, alpha=0.5, beta=2.0)),
    (12, 22, Call("Einsum", X, MATRIX, equation="...ij, kj")),
    (7, 22, Call("Conv", IMAGE, normal(6, 2, 2, 3), group=2, auto_pad="SAME_LOWER")),
    (7, 22, Call("ConvTranspose", IMAGE, normal(4, 2, 3, 3), CHANNEL, group=2, strides=[2, 1])),
    (
        7,
        22,
        Call("ConvTranspose", IMAGE, normal(4, 1, 3, 3), strides=[2, 2], output_shape=[10, 12]),
    ),
    (7, 22, Call("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1])),
    (7, 22, Call("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_UPPER")),
    (8, 22, Call("MaxPool", IMAGE, kernel_shape=[2, 3], storage_order=1, outputs=2)),
    (7, 22, Call("LpPool", IMAGE, kernel_shape=[2, 2], p=3)),
    (7, 22, Call("GlobalLpPool", IMAGE)),
    (7, 22, Call("MaxRoiPool", IMAGE, np.insert(REGIONS, 0, [1, 0], 1), pooled_shape=[2, 3])),
    (10, 22, Call("RoiAlign", IMAGE, REGIONS, np.array([1, 0]), output_height=2, output_width=2)),
    (16, 22, Call("GridSample", IMAGE, normal(2, 3, 3, 2), padding_mode="reflection")),
    (7, 22, Call("BatchNormalization", IMAGE, ROW, CHANNEL, ROW, np.abs(CHANNEL))),
    (7, 9, Call("BatchNormalization", X, MATRIX, MATRIX, MATRIX, POSITIVE[0], spatial=0)),
    (7, 22, Call("InstanceNormalization", IMAGE, ROW, CHANNEL)),
    (17, 22, Call("LayerNormalization", X, MATRIX, axis=1, outputs=3)),
    (18, 21, Call("GroupNormalization", IMAGE, ROW[:2], ROW[2:], num_groups=2)),
    (9, 22, Call("MeanVarianceNormalization", IMAGE)),
    (7, 22, Call("LRN", IMAGE, size=3, alpha=0.5)),
    (7, 9, Call("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5])),
    (9, 10, Call("Upsample", IMAGE, [1, 1, 2, 1.5], mode="linear")),
    (10, 11, Call("Resize", IMAGE, [1, 1, 0.6, 1.5])),
    (10, 11, Call("Resize", IMAGE, [1, 1, 0.6, 1.5], mode="linear")),
    (11, 22, Call("Resize", IMAGE, [], [], [2, 4, 7, 3], mode="cubic")),
    (7, 22, recurrent("RNN", 1, activations=["LeakyRelu", "Tanh"], activation_alpha=[0.3])),
    (7, 22, recurrent("GRU", 3, linear_before_reset=1, clip=0.8)),
    (7, 22, recurrent("LSTM", 4, normal(2, 3, 4, seed=5), normal(2, 12), outputs=3, clip=0.9)),
    (7, 22, recurrent("LSTM", 4, input_forget=1)),
    (10, 22, Call("QuantizeLinear", X * 4, SCALE, ZERO)),
    (13, 22, Call("DequantizeLinear", BYTES, np.abs(ROW), BYTES[0, :, 0, 0].copy())),
    (11, 22, Call("DynamicQuantizeLinear", X, outputs=3)),
    (10, 22, Call("MatMulInteger", BYTES, BYTES[0, 0].T.copy(), ZERO, ZERO)),
    (10, 22, Call("ConvInteger", BYTES, BYTES[:, :, :2, :2].copy(), ZERO, pads=[1, 1, 0, 0])),
    (12, 22, Call("SoftmaxCrossEntropyLoss", X, PICKS, POSITIVE[0, :, 0].copy(), ignore_index=1)),
]


def is_new_in(call, first, opset):
    return opset == first or onnx.defs.get_schema(call.op_type, opset).since_version == opset


@pytest.mark.parametrize("opset", range(7, 22))
def test_every_version_of_an_operator_matches_onnx_runtime(opset):
    calls = [c for first, end, c in CALLS if first <= opset < end and is_new_in(c, first, opset)]
    assert_matches_runtime(*model_of(calls, opset))


def test_opset_6_broadcasts_along_a_stated_axis():
    calls = [Call("Add", X, ROW[:3], broadcast=1, axis=1), Call("PRelu", X, ROW[:3])]
    model, inputs = model_of(calls, 6)
    added, rectified = load(model).run(inputs).values()
    np.testing.assert_allclose(added, X + ROW[:3, None])
    np.testing.assert_allclose(rectified, np.where(X < 0, X * ROW[:3, None], X))
