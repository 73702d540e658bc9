"""Every operator that PopXL and PopART both offer has one value and one gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from ipusim import popart, popxl
from ipusim.popxl import ops
from tests.popart.running import GRADIENT, SUM, Model, normal
from tests.popxl.running import evaluate, gradients

FLOATS = [np.float32, np.float16]
REDUCTIONS = {"mean": "Mean", "sum": "Sum", "none": "NoReduction"}
TINY_HALF = 2.0**-14

# Ties, both zeros, values on the bounds of the clip, and the tails of the activations.
EDGES = np.float32([[-0.0, 0, 1, 1, -2], [3, -5, 3, 0.5, -5], [0, 0, -1, 8, -0.5]])
X, Y = normal(3, 5), normal(3, 5, seed=1)
POSITIVE = np.abs(X) + 0.25
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, -2, 3])
IMAGE = np.round(2 * normal(2, 4, 5, 7)) / 2
CHANNELS = [normal(4, seed=seed) for seed in range(3)]
PROBABILITIES = np.float32([[0, 1, 0], [3e-5, 0.5, 0.5], [0.2, 0.3, 0.5], [0.1, 0.8, 0.1]])
STRAYS = np.int32([[0, -1, 2], [7, 1, -9]])
LARGE = np.int32([[2**26 + 1, 2**26 + 5, 2**26 + 3], [5, -(2**24) - 3, 2]])
MASK = X > 0


@dataclass(frozen=True)
class Case:
    """`in_popart` takes the model and the ids. The first `varying` operands get gradients."""

    in_popxl: Callable
    in_popart: Callable
    operands: tuple
    varying: int
    opset: int
    options: dict


CASES = {}


def case(name, in_popxl, in_popart, *operands, varying=1, opset=11, **options):
    CASES[name] = Case(in_popxl, in_popart, operands, varying, opset, options)


def onnx(method, *arguments, **attributes):
    return lambda m, *ids: getattr(m.onnx, method)(list(ids), *arguments, **attributes)


def graphcore(method, *arguments, **attributes):
    return lambda m, *ids: getattr(m.graphcore, method)(list(ids), *arguments, **attributes)


def given(op, *arguments, **keywords):
    return lambda *ts: op(*ts, *arguments, **keywords)


def with_constants(method, *constants, **attributes):
    def build(m, *ids):
        ids = [*ids, *(m.onnx.constant(each) for each in constants)]
        return getattr(m.onnx, method)(ids, **attributes)

    return build


def first(build):
    return lambda *arguments: build(*arguments)[0]


def elementwise_cases():
    for name in ("abs", "ceil", "cos", "exp", "floor", "relu", "sign", "sin", "tanh"):
        case(name, getattr(ops, name), onnx(name), EDGES)
    for name in ("log", "sqrt"):
        case(name, getattr(ops, name), onnx(name), POSITIVE)
    for name in ("gelu", "geluerf", "swish", "detach"):
        varying = 0 if name == "detach" else 1
        case(name, getattr(ops, name), graphcore(name), EDGES, varying=varying)
    for name in ("isnan", "isinf", "sign"):
        case(f"{name} of nan", getattr(ops, name), onnx(name), SPECIAL, varying=0)
    for name in ("add", "sub", "mul", "div"):
        case(name, getattr(ops, name), onnx(name), EDGES, POSITIVE[0], varying=2)
    for name in ("equal", "greater"):
        case(name, getattr(ops, name), onnx(name), EDGES, EDGES[0], varying=0)
    for name in ("logical_and", "logical_or"):
        case(name, getattr(ops, name), onnx(name), MASK, Y > 0, varying=0)
    case("logical_not", ops.logical_not, onnx("logical_not"), MASK, varying=0)
    case("negate", ops.negate, onnx("neg"), EDGES)
    case("pow", ops.pow, onnx("pow"), POSITIVE, EDGES / 4, varying=2)
    case("fmod", ops.fmod, graphcore("fmod"), EDGES, POSITIVE, varying=2)
    case("maximum", ops.maximum, onnx("max"), EDGES, EDGES[0], Y, varying=3)
    case("clip", given(ops.clip, -1, 3), onnx("clip", max=3.0, min=-1.0), EDGES, opset=10)
    case("cast", given(ops.cast, popxl.int32), onnx("cast", "INT32"), EDGES * 1.5, varying=0)
    scaled_add = given(ops.scaled_add, 3.0, -1.0), graphcore("scaledadd", 3.0, -1.0)
    case("scaled_add", *scaled_add, X, Y, varying=2)
    case("scaled_add of integers", *scaled_add, LARGE, LARGE // 3, varying=0)
    increment = given(ops.increment_mod, 2, 3), graphcore("incrementmod", 2, 3)
    case("increment_mod", *increment, EDGES, varying=0)
    case("increment_mod of integers", *increment, LARGE, varying=0)
    divisors = np.int32([2, -3, 2])
    case("div of integers", ops.div, onnx("div"), LARGE, divisors, varying=0)
    case("fmod of integers", ops.fmod, graphcore("fmod"), LARGE, divisors, varying=0)
    case("pow of integers", ops.pow, onnx("pow"), np.int32([3, 2, -1]), divisors, varying=0)
    where = lambda a, b, c: ops.where(c, a, b), lambda m, a, b, c: m.onnx.where([c, a, b])
    case("where", *where, X, Y, MASK, varying=2)


def reduction_cases():
    for name in ("sum", "mean", "prod", "max", "min", "l1", "l2", "logsumexp", "sumsquare"):
        case(name, given(getattr(ops, name), 1, True), onnx(f"reduce{name}", [1], 1), EDGES)
    case("logsum", ops.logsum, onnx("reducelogsum", keepdims=0), POSITIVE)
    case("mean of integers", given(ops.mean, 1), onnx("reducemean", [1], 0), LARGE, varying=0)
    case("median", given(ops.median, [1, 3]), first(graphcore("reducemedian", [1, 3], 0)), IMAGE)
    for name in ("argmax", "argmin"):
        case(name, given(getattr(ops, name), 1), onnx(name, 1, 0), EDGES, varying=0)
    case("cumsum", given(ops.cumsum, -1), with_constants("cumsum", np.array(-1)), EDGES)
    case("softmax", given(ops.softmax, 2), onnx("softmax", 2), IMAGE)
    for largest in (0, 1):
        top = with_constants("topk", np.array([4]), axis=1, largest=largest)
        case(f"topk {largest}", given(ops.topk, 4, 1, bool(largest), True), top, EDGES)


def indexing_cases():
    for start in ([1, 2], [-1, 9]):
        window, index = ([0, 1], [2, 2]), np.int32(start)
        read = given(ops.dynamic_slice, *window, False), graphcore("dynamicslice", *window)
        case(f"dynamic_slice {start}", *read, X, index)
        case(
            f"dynamic_update {start}",
            lambda x, patch, i, window=window: ops.dynamic_update(x, i, patch, *window, False),
            lambda m, x, patch, i, window=window: m.graphcore.dynamicupdate([x, i, patch], *window),
            *(X, Y[:2, :2], index),
            varying=2,
        )
    case("gather", given(ops.gather, 1), onnx("gather", 1), X, STRAYS)
    case("gather unsigned", given(ops.gather, 1), onnx("gather", 1), X, np.uint32([4, 0, 9]))
    grouped = given(ops.groupedgather, 1, 2), graphcore("groupedgather", 1, 2)
    case("groupedgather", *grouped, X[:2], STRAYS)
    case(
        "scatter",
        lambda x, values, i: ops.scatter(x, i, values, 1),
        lambda m, x, values, i: m.onnx.scatter([x, i, values], 1),
        *(X, Y[:2, :3], np.int32([[1, 1, 4], [0, 7, 2]])),
        varying=2,
    )
    for name, member in {"sum": "Sum", "max": "Max", "min": "Min", "none": "NoReduction"}.items():
        case(
            f"scatter_reduce {name}",
            given(ops.scatter_reduce, name, axis=1, axis_size=4),
            graphcore("scatterreduce", 4, 1, getattr(popart.ScatterReduction, member)),
            *(EDGES, np.int32([0, 2, 0, 9, -1])),
        )
    case(
        "onehot",
        lambda values, i: ops.onehot(i, popxl.constant(3), values, 1),
        lambda m, values, i: m.onnx.onehot([i, m.onnx.constant(np.array(3)), values], 1),
        *(np.float32([-1, 2]), STRAYS),
    )
    case("subsample", given(ops.subsample, [2, 3]), graphcore("subsample", [2, 3]), X)
    case("slice", given(ops.slice, 1, 9, axis=1), graphcore("slice", [9], [1], [1]), X)
    case("reshape", given(ops.reshape, [5, -1]), graphcore("reshape", [5, -1]), X)
    case("transpose", ops.transpose, onnx("transpose"), X)
    case("squeeze", ops.squeeze, onnx("squeeze"), X[:1])
    case("split", given(ops.split, [2, 3], 1), onnx("split", 2, 1, [2, 3]), X)
    case("concat", lambda *ts: ops.concat(ts, 1), onnx("concat", 1), X, Y, varying=2)


def layer_cases():
    case("matmul", ops.matmul, onnx("matmul"), X, Y.T.copy(), varying=2)
    geometry, kernel = {"strides": [2, 1], "pads": [1, 0, 1, 1]}, normal(4, 4, 2, 2)
    case("conv", given(ops.conv, *geometry.values()), onnx("conv", **geometry), IMAGE, kernel)
    transposed = given(ops.conv_transpose, *geometry.values()), onnx("convtranspose", **geometry)
    case("conv_transpose", *transposed, IMAGE, kernel, varying=2)
    window = [3, 2], *geometry.values()
    case("max_pool", given(ops.max_pool, *window), onnx("maxpool", 1, [3, 2], **geometry), IMAGE)
    average = onnx("averagepool", [3, 2], **geometry)
    case("average_pool", given(ops.average_pool, *window), average, IMAGE)
    for strided in (False, True):
        case(
            f"group_norm {strided=}",
            given(ops.group_norm, 2),
            first(graphcore("groupnormalization", 2)),
            *(IMAGE, *CHANNELS[:2]),
            varying=3,
            groupNormStridedChannelGrouping=strided,
        )
    batch_norm = ops.batch_norm_inference, onnx("batchnormalization", 1)
    case("batch_norm", *batch_norm, IMAGE, *CHANNELS, POSITIVE[0, :4], varying=3)
    scales, no_region = np.float32([1, 1, 1.7, 0.8]), np.float32([])
    for mode in ("nearest", "linear", "cubic"):
        resize = with_constants("resize", no_region, scales, mode=mode)
        case(f"interpolate {mode}", given(ops.interpolate, scales, mode), resize, IMAGE)
    as_pytorch = given(ops.interpolate, scales, nearest_mode="pytorch")
    resize = with_constants("resize", no_region, scales, nearest_mode="pytorch")
    case("interpolate pytorch", as_pytorch, resize, IMAGE)
    case("interpolate opset 10", as_pytorch, with_constants("resize", scales), IMAGE, opset=10)
    case(
        "roi_align",
        given(ops.roi_align, (2, 3), 1.0, 2),
        onnx("roialign", output_height=2, output_width=3, sampling_ratio=2),
        *(IMAGE, np.float32([[0, 0, 4, 3], [2, 1, 9, 9]]), np.int32([1, 0])),
    )
    for name, member in REDUCTIONS.items():
        for ignored, is_log in ((None, False), (2, False), (2, True)):
            case(
                f"nll_loss {name} {ignored=} {is_log=}",
                given(ops.nll_loss, ignored, name, is_log),
                graphcore("nllloss", getattr(popart.ReductionType, member), ignored, is_log),
                *(PROBABILITIES, np.int32([0, 0, 2, 5])),
            )


for add_cases in (elementwise_cases, reduction_cases, indexing_cases, layer_cases):
    add_cases()


def typed(case, dtype):
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in case.operands]


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def seed(shape):
    """The gradient of the first result."""
    return np.asarray(np.tanh(normal(*shape, seed=7)))


def through_popxl(case, dtype):
    """The results, and then the gradients."""

    def build():
        for name, value in case.options.items():
            setattr(popxl.gir()._pb_ir.getSessionOptions(), name, value)
        ts = [popxl.variable(x) for x in typed(case, dtype)]
        results = listed(case.in_popxl(*ts))
        if not case.varying:
            return results
        return [*results, *gradients(case.in_popxl, ts, seed, range(case.varying))[1]]

    return evaluate(build)


def through_popart(case, dtype):
    m = Model(case.opset)
    operands = typed(case, dtype)
    ids = [*map(m.weight, operands[: case.varying]), *map(m.input, operands[case.varying :])]
    anchors, loss = listed(case.in_popart(m, *ids)), None
    if case.varying:
        weights = m.onnx.constant(seed(m.builder.getTensorShape(anchors[0])).astype(dtype))
        loss = m.graphcore.identityloss([m.onnx.mul([anchors[0], weights])], SUM)
        anchors += [GRADIENT + id for id in ids[: case.varying]]
    values = m.run(anchors, loss, **case.options)
    return [values[id] for id in anchors]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name, case in CASES.items()
        for dtype in (FLOATS if case.operands[0].dtype.kind == "f" else FLOATS[:1])
    ],
)
def test_both_give_the_same_values_and_gradients(name, dtype):
    from_popxl, from_popart = through_popxl(CASES[name], dtype), through_popart(CASES[name], dtype)
    # XLA fuses the two programs differently, which may move the last bit.
    tolerance = 2 * float(np.finfo(dtype).eps)
    for position, (a, b) in enumerate(zip(from_popxl, from_popart, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), position
        if a.dtype.kind == "f":
            # PopXL's norms have a gradient of their own, which reads the forward statistics.
            slack = 4 * tolerance * np.abs(b).max() if "norm" in name.lower() else 0
            np.testing.assert_allclose(a, b, tolerance, slack, err_msg=f"result {position}")
        else:
            np.testing.assert_array_equal(a, b)


def expectations():
    """By case and type: the position of a result, and its value from NumPy."""
    x = EDGES.astype(np.float64)
    gelu = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    yield "gelu", np.float32, 0, gelu
    yield "sign of nan", np.float32, 0, [0, 1, -1, 0, 0, -1, 1]
    yield "pow of integers", np.int32, 0, [9, 0, 1]
    yield "scaled_add of integers", np.int32, 0, 3 * LARGE - LARGE // 3
    yield "mean of integers", np.int32, 0, np.trunc(LARGE.mean(1))
    yield "logsumexp", np.float16, 0, np.log(np.exp(x).sum(1, keepdims=True))
    yield "topk 1", np.float32, 1, np.argsort(-EDGES, 1, kind="stable")[:, :4]
    yield "dynamic_slice [-1, 9]", np.float32, 0, X[:2, 3:]
    yield "onehot", np.float32, 0, np.where(STRAYS[:, None] == np.arange(3)[:, None], 2, -1)
    rows, columns = (np.arange(8) / 1.7).astype(int), (np.arange(5) / 0.8).astype(int)
    yield "interpolate opset 10", np.float32, 0, IMAGE[:, :, rows][..., columns]
    nll, picked = "nll_loss none ignored=None is_log=False", [TINY_HALF, TINY_HALF, 0.5, TINY_HALF]
    yield nll, np.float16, 0, -np.log(picked)
    hot = np.int32([0, 0, 2, 5])[:, None] == np.arange(3)
    yield nll, np.float16, 1, hot * (-seed((4,)) / picked)[:, None]


@pytest.mark.parametrize(
    ("name", "dtype", "position", "expected"),
    list(expectations()),
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("through", [through_popxl, through_popart])
def test_edges_against_numpy(through, name, dtype, position, expected):
    tolerance = {np.float32: 1e-5, np.float16: 1e-3, np.int32: 0}[dtype]
    np.testing.assert_allclose(through(CASES[name], dtype)[position], expected, tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [None, [32, 1, 1]])
def test_dropout_scales_what_it_keeps_alike(shape, dtype):
    """The masks differ, since one API takes a seed tensor and the other a session's seed."""
    x, ratio = np.stack([POSITIVE] * 32).astype(dtype), 0.1
    words = np.uint32([1, 2])

    def in_popxl(t):
        if shape is None:
            return ops.dropout(t, popxl.constant(words), ratio)
        return ops.shaped_dropout(t, popxl.constant(words), shape, ratio)

    in_popart = graphcore("shapeddropout", shape, ratio) if shape else onnx("dropout", 1, ratio)
    dropout, scale = Case(in_popxl, in_popart, (x,), 1, 11, {}), dtype(1 / (1 - ratio))
    for y, dx in (through_popxl(dropout, dtype), through_popart(dropout, dtype)):
        assert y.any()
        np.testing.assert_array_equal(y, (y != 0) * x * scale)
        np.testing.assert_array_equal(dx, (y != 0) * seed(x.shape).astype(dtype) * scale)
