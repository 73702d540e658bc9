"""Each `aiOnnx` method against ONNX Runtime, and its gradient against differences of that."""

import inspect

import numpy as np
import onnxruntime
import pytest

from ipusim import popart
from tests.popart.running import GRADIENT, Model, assert_same, normal

X, Y, IMAGE = normal(2, 3, 4), normal(3, 1, seed=1), normal(1, 4, 5, 5)
UNIT, POSITIVE = np.tanh(X) * 0.8, np.abs(X) + 0.5
FLAGS, INDICES = X > 0, np.array([[2, 0], [1, 2]], np.int32)
CHANNELS = normal(4)


class Const:
    def __init__(self, values, dtype=np.int64):
        self.array = np.array(values, dtype)


def case(method, *operands, opset=11, **attributes):
    return method, operands, opset, attributes


def recurrent(method, gates, outputs, **attributes):
    shapes = [(3, 2, 4), (1, gates * 3, 4), (1, gates * 3, 3), (1, gates * 6)]
    return case(
        method, *(normal(*s) / 2 for s in shapes), num_outputs=outputs, hidden_size=3, **attributes
    )


UNARY = """abs asinh atan ceil cos cosh elu erf exp floor hardsigmoid identity leakyrelu neg relu
    round selu shrink sigmoid sign sin sinh softplus softsign tanh thresholdedrelu isnan isinf"""
REDUCTIONS = "l1 l2 logsum logsumexp max mean min prod sum sumsquare"
FAMILIES = {
    "unary": [
        *(case(name, X) for name in UNARY.split()),
        *(case(name, UNIT) for name in ("acos", "asin", "atanh", "tan")),
        *(case(name, POSITIVE + 1) for name in ("acosh", "log", "reciprocal", "sqrt")),
        case("clip", X, Const(-0.5, np.float32), Const(0.7, np.float32)),
        case("cast", X * 3, to="INT64"),
        case("cast", INDICES, to="DOUBLE"),
    ],
    "binary": [
        *(
            case(n, X, Y)
            for n in ["add", "sub", "mul", "sum", "max", "min", "mean", "prelu", "less", "greater"]
        ),
        case("div", Y, POSITIVE),
        case("pow", POSITIVE, Y),
        case("mod", INDICES + 5, INDICES + 1),
        case("equal", INDICES, INDICES.T.copy()),
        case("add", INDICES.astype(np.int64), Const(3)),
        *(case(f"logical_{name}", FLAGS, Y > 0) for name in ("and", "or", "xor")),
        case("logical_not", FLAGS),
        case("where", FLAGS, X, Y),
        case("bitshift", INDICES.astype(np.uint32), INDICES.astype(np.uint32), direction="LEFT"),
        case("matmul", X, normal(4, 2)),
        case("matmul", normal(3), X),
        case(
            "gemm", normal(4, 3), normal(2, 4), normal(2), alpha=0.5, beta=2, transA=1, transB=True
        ),
    ],
    "reductions": [
        *(case(f"reduce{name}", POSITIVE, axes=[0, -1], keepdims=0) for name in REDUCTIONS.split()),
        case("reducesum", X),
        *(case(name, X) for name in ("softmax", "logsoftmax", "hardmax")),
        case("cumsum", X, Const(1), exclusive=1, reverse=1),
    ],
    "movement": [
        case("reshape", X, Const([0, -1])),
        case("flatten", X, axis=2),
        case("squeeze", Y, axes=[]),
        case("unsqueeze", X, axes=[0, 4]),
        case("transpose", X, perm=[2, 0, 1]),
        case("expand", Y, Const([2, 3, 4])),
        case("tile", Y, Const([2, 3])),
        case("concat", X, UNIT, axis=-1),
        case("split", X, num_outputs=2, axis=2, split=[1, 3]),
        case("slice", X, Const([3]), Const([0]), Const([2]), Const([-2])),
        case("pad", X, Const([0, 1, 2, 0, 1, 0]), mode="reflect"),
        case("gather", X, INDICES, axis=1),
        case("gatherelements", X[0], INDICES, axis=1),
        case("gathernd", X, Const([[1, 2], [0, 1]])),
        case("scatterelements", X[0], INDICES, normal(2, 2), axis=1),
        case("onehot", Const([0, 2]), Const(3), normal(2)),
        case("depthtospace", IMAGE, blocksize=2, mode="CRD"),
        case("spacetodepth", normal(1, 2, 4, 2), blocksize=2),
        case("shape", X),
        case("constantofshape", Const([2, 3]), value=np.array([3], np.int32)),
        case("range", Const(1), Const(9), Const(3)),
    ],
    "layers": [
        case(
            "conv", IMAGE, normal(6, 2, 2, 2), normal(6), group=2, pads=[1, 0, 1, 0], strides=[2, 1]
        ),
        case("convtranspose", IMAGE, normal(4, 2, 2, 2), strides=[2, 2], pads=[]),
        case("maxpool", IMAGE, num_outputs=1, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        case("averagepool", IMAGE, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        case("globalaveragepool", IMAGE),
        case("globalmaxpool", IMAGE),
        case("instancenormalization", IMAGE, CHANNELS, CHANNELS),
        case(
            "batchnormalization",
            IMAGE,
            CHANNELS,
            CHANNELS,
            *[Const([1, 2, 3, 4], np.float32)] * 2,
            num_outputs=1,
        ),
        case("lrn", IMAGE, size=3, alpha=0.1),
        case(
            "resize", IMAGE, Const([], np.float32), Const([1, 1, 2, 2], np.float32), mode="linear"
        ),
    ],
    "recurrent": [
        recurrent("lstm", 4, 3, clip=None),
        recurrent("gru", 3, 2),
        recurrent("rnn", 1, 2),
    ],
    "opset 9": [
        case("slice", X, opset=9, starts=[1], ends=[3], axes=[2]),
        case("pad", X, opset=9, pads=[0, 1, 0, 0, 0, 2], value=2),
        case("clip", X, opset=9, max=0.4, min=-0.3),
        case("upsample", IMAGE, Const([1, 1, 2, 3], np.float32), opset=9),
        case("scatter", X[0], INDICES, normal(2, 2), opset=9, axis=1),
    ],
    "opset 10": [case("resize", IMAGE, Const([1, 1, 2, 3], np.float32), opset=10)],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family):
    m = Model(FAMILIES[family][0][2])
    cases = []
    for method, operands, _, attributes in FAMILIES[family]:
        ids = [m.onnx.constant(x.array) if isinstance(x, Const) else m.input(x) for x in operands]
        made = getattr(m.onnx, method)(ids, **attributes)
        outputs = [made] if isinstance(made, str) else made
        floats = [y for y in outputs if m.builder.getTensorDtypeString(y) == "float32"]
        varying = [x for x in ids if floats and x in m.inputs and m.inputs[x].dtype == np.float32]
        cases.append((method, outputs, floats, [] if method == "hardmax" else varying))
    every = [y for _, outputs, _, _ in cases for y in outputs]
    for y in every:
        m.builder.addOutputTensor(y)
    peer = onnxruntime.InferenceSession(m.builder.getModelProto())
    differentiable = [y for _, _, floats, _ in cases for y in floats]
    loss, weights = m.weighted_sum(differentiable)
    weight_of = dict(zip(differentiable, weights, strict=True))
    results = m.run([*every, *(GRADIENT + x for *_, varying in cases for x in varying)], loss)

    for y, expected in zip(every, peer.run(every, m.inputs), strict=True):
        assert_same(results[y], expected, y)
        assert m.builder.getTensorShape(y) == list(expected.shape)
    for method, _, floats, varying in cases:
        for x in varying:
            step = normal(*m.inputs[x].shape, seed=3) * np.float32(1e-3)
            ends = [peer.run(floats, m.inputs | {x: m.inputs[x] + s * step}) for s in (1, -1)]
            change = sum(
                ((a - b) * weight_of[y]).sum() for y, a, b in zip(floats, *ends, strict=True)
            )
            slope = (results[GRADIENT + x] * step).sum()
            assert slope == pytest.approx(change / 2, rel=0.02, abs=2e-5), method


def test_indices_of_searches_are_int32():
    m = Model()
    x = m.input(X)
    largest, smallest = m.onnx.argmax([x], 1, 0), m.onnx.argmin([x], axis=-1)
    values, places = m.onnx.topk([x, m.onnx.constant(np.array([2]))], axis=2)
    results = m.run([largest, smallest, values, places])
    assert_same(results[largest], X.argmax(1).astype(np.int32))
    assert_same(results[smallest], X.argmin(-1, keepdims=True).astype(np.int32))
    assert_same(results[values], -np.sort(-X)[..., :2])
    assert_same(results[places], np.argsort(-X)[..., :2].astype(np.int32))


def test_random_operators_take_no_ids():
    m = Model()
    wide, halves = (
        m.onnx.randomuniform([500], high=3, low=2),
        m.onnx.randomnormal(shape=[500], dtype=10),
    )
    results = m.run([wide, halves])
    assert 2 <= results[wide].min() < 2.1 and 2.9 < results[wide].max() <= 3
    assert results[halves].dtype == np.float16 and results[halves].std() == pytest.approx(
        1, abs=0.25
    )


def test_every_tie_gets_the_whole_gradient():
    m = Model()
    x, y = m.input(np.float32([1, 3, 3])), m.input(np.float32([1, 0, 4]))
    ends = [m.onnx.reducemax([x]), m.onnx.min([x, y])]
    loss = m.onnx.sum([m.graphcore.identityloss([end], popart.ReductionType.Sum) for end in ends])
    results = m.run([GRADIENT + x, GRADIENT + y], loss)
    assert_same(results[GRADIENT + x], np.float32([1, 1, 2]))
    assert_same(results[GRADIENT + y], np.float32([1, 1, 0]))


def test_no_axes_reduce_nothing_and_abs_is_flat_at_zero():
    m = Model(6)
    data = np.array([-2, 0, 3], np.float32)
    x = m.input(data)
    y = m.onnx.reducel1([x], axes=[])
    results = m.run([y, GRADIENT + x], m.graphcore.l1loss([y], 3.0))
    assert_same(results[y], np.abs(data))
    assert_same(results[GRADIENT + x], np.sign(data))


@pytest.mark.parametrize(
    ("method", "parameters"),
    {
        "conv": "dilations group kernel_shape pads strides",
        "gemm": "alpha beta transA transB",
        "reducesum": "axes keepdims",
        "dropout": "num_outputs ratio",
        "split": "num_outputs axis split",
        "cast": "to",
        "maxpool": "num_outputs kernel_shape ceil_mode dilations pads storage_order strides",
        "logical_if": "num_outputs else_branch then_branch",
        "loop": "num_outputs body",
    }.items(),
)
def test_order_of_arguments(method, parameters):
    found = inspect.signature(getattr(Model().onnx, method)).parameters.values()
    positional = [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == ["args", *parameters.split(), "debugContext"]


def test_subgraphs():
    m = Model()
    b, data = m.builder, normal(3)
    x, w, flag = m.input(data), m.input(data + 1), m.input(np.array(True))
    then, otherwise, body, step, callee = (b.createSubgraphBuilder() for _ in range(5))
    then.addInputTensorFromParentGraph(x)
    then.addOutputTensor(then.aiOnnx.mul([x, x]))
    otherwise.addOutputTensor(otherwise.aiOnnx.neg([x]))
    (chosen,) = m.onnx.logical_if([flag], 1, otherwise, then)

    body.addInputTensor(popart.TensorInfo("INT64", []))
    body.addOutputTensor(body.addInputTensor("BOOL", []))
    body.addOutputTensor(body.aiOnnx.mul([body.addUntypedInputTensor(), w]))
    bounds = [m.onnx.constant(np.array(3)), m.onnx.constant(np.array(True))]
    (looped,) = m.onnx.loop([*bounds, x], 1, body)

    total = step.aiOnnx.add([step.addUntypedInputTensor(), step.addUntypedInputTensor()])
    step.addOutputTensor(total)
    step.addOutputTensor(total)
    _, running = m.onnx.scan([m.onnx.constant(np.float32(0)), x], 2, step, 1)

    callee.addInputTensorFromParentGraph(x)
    callee.addOutputTensor(callee.aiOnnx.sub([x, callee.addUntypedInputTensor()]))
    (called,) = m.graphcore.call([x, w], 1, callee)

    outputs = [chosen, looped, running, called]
    assert [b.getTensorShape(y) for y in outputs] == [[3]] * 4
    loss, (dy, *_) = m.weighted_sum(outputs)
    results = m.run([*outputs, GRADIENT + x, GRADIENT + w], loss)
    for y, value in zip(
        outputs, [data**2, data * (data + 1) ** 3, data.cumsum(), -np.ones_like(data)], strict=True
    ):
        assert_same(results[y], value)
    assert_same(
        results[GRADIENT + x], dy * (2 * data + (data + 1) ** 3 + 1) + dy[::-1].cumsum()[::-1]
    )
    assert_same(results[GRADIENT + w], dy * (3 * data * (data + 1) ** 2 - 1))
