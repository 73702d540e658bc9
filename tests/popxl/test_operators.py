"""Every operator against NumPy, and its gradients against central differences of NumPy's."""

import functools
import itertools
import math

import numpy as np
import pytest

from ipusim import popxl
from ipusim.popxl import ops
from tests.checks import normal
from tests.popxl.running import assert_same, evaluate, gradients

X, Y, ROW = normal(2, 3), normal(2, 3, seed=1), normal(3, seed=2)
CUBE, IMAGE = normal(2, 3, 4, seed=3), normal(1, 4, 4, 5, seed=4)
POSITIVE, FOUR = np.abs(Y) + 0.5, normal(4, seed=5)
INTS, FLAGS = np.array([[7, -7, 0], [2, 5, -3]], np.int32), np.array([True, False, True])
ODD = np.array([np.nan, np.inf, -2, 0], np.float32)
PROBS, LABELS = POSITIVE / POSITIVE.sum(1, keepdims=True), np.array([2, 0], np.uint32)
INDEX = np.array([[1, 0, 1], [0, 1, 0]], np.int32)
KERNEL = normal(4, 2, 2, 3, seed=6)


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def windows(x, kernel, stride=(1, 1), pads=(0, 0, 0, 0), dilation=(1, 1), fill=0):
    x = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv(x, w, groups=1, **geometry):
    pairs = zip(
        np.split(windows(x, w.shape[2:], **geometry), groups, 1), np.split(w, groups), strict=True
    )
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


def conv_transpose(x, w, stride, extra=0):
    sizes = [(n - 1) * stride + k + extra for n, k in zip(x.shape[2:], w.shape[2:], strict=True)]
    y = np.zeros((len(x), w.shape[1], *sizes))
    for i, j in np.ndindex(x.shape[2:]):
        patch = y[:, :, i * stride : i * stride + w.shape[2], j * stride : j * stride + w.shape[3]]
        patch += np.einsum("nc,coij->noij", x[:, :, i, j], w)
    return y


def group_norm(x, weight, bias, groups):
    rows = x.reshape(len(x), groups, -1)
    rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    return rows.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]


def patched(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def folded(ufunc, start, x, index):
    start = start.astype(x.dtype)
    ufunc.at(start, index, x)
    return start


def with_arguments(op, *arguments, **keywords):
    return lambda *xs: op(*xs, *arguments, **keywords)


def gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def geluerf(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


A = with_arguments
REDUCTIONS = {
    **{name: getattr(np, name) for name in ("sum", "mean", "prod", "max", "min")},
    "median": lambda x, **k: np.quantile(x, 0.5, method="lower", **k),
    "l1": lambda x, **k: np.abs(x).sum(**k),
    "l2": lambda x, **k: np.sqrt((x * x).sum(**k)),
    "logsum": lambda x, **k: np.log(x.sum(**k)),
    "logsumexp": lambda x, **k: np.log(np.exp(x).sum(**k)),
    "sumsquare": lambda x, **k: (x * x).sum(**k),
}

# Each case is the op, its counterpart in NumPy, and the operands.
SMOOTH = {
    "add": (ops.add, np.add, X, ROW),
    "sub": (ops.sub, np.subtract, ROW, X),
    "mul": (ops.mul, np.multiply, X, ROW),
    "div": (ops.div, np.divide, ROW, POSITIVE),
    "fmod": (ops.fmod, np.fmod, X * 3, POSITIVE),
    "pow": (ops.pow, np.power, POSITIVE, ROW),
    "pow of a host value": (lambda x: x**3, lambda x: x**3, X),
    "maximum": (ops.maximum, lambda x, y, z: np.maximum(np.maximum(x, y), z), X, Y, ROW),
    **{n: (getattr(ops, n), getattr(np, n), X) for n in ("abs", "exp", "sin", "cos", "tanh")},
    **{n: (getattr(ops, n), getattr(np, n), POSITIVE) for n in ("sqrt", "log", "log2")},
    "negate": (ops.negate, np.negative, X),
    "relu": (ops.relu, lambda x: np.maximum(x, 0), X),
    "swish": (ops.swish, lambda x: x / (1 + np.exp(-x)), X),
    "gelu": (ops.gelu, gelu, X),
    "geluerf": (ops.geluerf, geluerf, X),
    "clip": (A(ops.clip, -0.3, 0.2), A(np.clip, -0.3, 0.2), X),
    "clamp": (A(ops.clamp, max=0.2), A(np.minimum, 0.2), X),
    "where": (ops.where, np.where, INTS, X, ROW),
    "scaled_add": (A(ops.scaled_add, b=-2.0), lambda x, y: x - 2 * y, X, Y),
    "scaled_add by a tensor": (ops.scaled_add, lambda x, y, a: a * x + y, X, Y, ROW[0]),
    **{
        f"{name} over {axes}": (A(getattr(ops, name), **axes), A(reference, **axes), CUBE**2 + 0.1)
        for (name, reference), axes in zip(
            REDUCTIONS.items(),
            itertools.cycle([{"axis": None}, {"axis": -2}, {"axis": (0, 2), "keepdims": True}]),
        )
    },
    "cumsum": (A(ops.cumsum, 1), A(np.cumsum, 1), X),
    "lamb_square": (ops.lamb_square, lambda x: (x * x).sum(), X),
    "topk": (lambda x: ops.topk(x, 2, 1, False, True)[0], lambda x: np.sort(x, 1)[:, :2], CUBE),
    "softmax": (A(ops.softmax, 1), A(softmax, (1, 2)), CUBE),
    "matmul": (ops.matmul, np.matmul, X, CUBE),
    "matmul of a vector": (A(ops.matmul, 0.3), np.matmul, CUBE, FOUR),
    "reshape": (A(ops.reshape, (4, -1)), A(np.reshape, (4, -1)), CUBE),
    "flatten": (ops.flatten, np.ravel, CUBE),
    "transpose": (ops.transpose, np.transpose, CUBE),
    "views": (lambda x: ops.slice_(x.T_, 1).flatten_(), lambda x: x.T[1:].ravel(), X),
    "permute": (A(ops.transpose, (1, 0, 2)), A(np.transpose, (1, 0, 2)), CUBE),
    "squeeze": (ops.squeeze, np.squeeze, IMAGE),
    "concat": (lambda *xs: ops.concat(xs, -1), lambda *xs: np.concatenate(xs, -1), X, Y),
    "split": (lambda x: ops.split(x, 2, 2)[1], lambda x: x[..., 2:], CUBE),
    "split by sizes": (lambda x: ops.split(x, [1, 2], 1)[1], lambda x: x[:, 1:], CUBE),
    "slice": (A(ops.slice, [1, None], [99, 0], [1, -2], [1, 2]), lambda x: x[:, 1:, :0:-2], CUBE),
    "subsample": (A(ops.subsample, [1, 2]), lambda x: x[:, ::2], CUBE),
    "index": (lambda x: x[-1, ::-1, 2], lambda x: x[-1, ::-1, 2], CUBE),
    "index by a list": (lambda x: x[[[1], [0]]], lambda x: x[[[1], [0]]], X),
    "mask": (lambda x: x[FLAGS], lambda x: x * FLAGS, X),
    "diag": (popxl.Tensor.diag, np.diag, X.T),
    "identity": (ops.identity, lambda x: x, X),
    "detach": (lambda x: x * x.detach() * x.detach_(), lambda x: x * X * X, X),
    "dynamic_slice": (
        A(ops.dynamic_slice, [2, 0], [2, 1], False),
        lambda x, _: x[:1, :, 2:],
        *(CUBE, LABELS),
    ),
    "dynamic_update": (
        A(ops.dynamic_update, [2], [1], True),
        lambda x, _, y: patched(x, np.s_[..., 2:3], y),
        *(CUBE, LABELS[:1], X[..., None]),
    ),
    "gather": (A(ops.gather, 1), A(np.take, 1), CUBE, INDEX),
    "tied_gather": (ops.tied_gather, A(np.take, 0), X, INDEX),
    "gather with zeros": (
        A(ops.gather, zero_OOR=True),
        lambda x, i: np.where((i >= 0) & (i < 4), x[i % 4], 0),
        *(FOUR, INTS),
    ),
    "groupedgather": (A(ops.groupedgather, 1, 2), A(np.take_along_axis, 1), X, INDEX),
    "scatter": (
        ops.scatter,
        lambda x, i, y: patched(x, (i[0], range(3)), y[0]),
        *(X, INDEX[:1], Y[:1]),
    ),
    "scatter_reduce": (
        A(ops.scatter_reduce, "sum", axis_size=3),
        lambda x, i: folded(np.add, np.zeros(3), x, i),
        *(ROW, INDEX[0]),
    ),
    "scatter_reduce from values": (
        lambda x, i, start: ops.scatter_reduce(x, i, "max", start),
        lambda x, i, start: folded(np.maximum, start, x, i),
        *(ROW, INDEX[0], FOUR),
    ),
    "grouped_scatter_reduce": (
        A(ops.grouped_scatter_reduce, "sum", axis=1, axis_size=2, group_size=2),
        lambda x, i: folded(np.add, np.zeros((2, 2)), x, ([[0], [1]], i)),
        *(X, INDEX),
    ),
    "conv": (
        A(ops.conv, (2, 1), (1, 0, 0, 2), (1, 2), 2),
        A(conv, 2, stride=(2, 1), pads=(1, 0, 0, 2), dilation=(1, 2)),
        *(IMAGE, KERNEL),
    ),
    "conv of the same size": (
        A(ops.conv, groups=2, pad_type="same_lower"),
        A(conv, 2, pads=(1, 1, 0, 1)),
        *(IMAGE, KERNEL),
    ),
    "conv_transpose": (
        A(ops.conv_transpose, (2, 2), output_padding=(1, 1)),
        A(conv_transpose, 2, 1),
        *(IMAGE, KERNEL),
    ),
    "max_pool": (A(ops.max_pool, (2, 3)), lambda x: windows(x, (2, 3)).max((4, 5)), IMAGE),
    "average_pool": (
        A(ops.average_pool, (2, 2), (2, 2), (1, 1, 0, 0)),
        lambda x: np.nanmean(windows(x, (2, 2), (2, 2), (1, 1, 0, 0), fill=np.nan), (4, 5)),
        IMAGE,
    ),
    "group_norm": (A(ops.group_norm, 2), A(group_norm, 2), IMAGE, FOUR, FOUR[::-1]),
    "layer_norm": (ops.layer_norm, A(group_norm, 1), IMAGE, FOUR, FOUR[::-1]),
    "batch_norm_inference": (
        ops.batch_norm_inference,
        lambda x, scale, bias, mean, var: (x - mean) / np.sqrt(var + 1e-5) * scale + bias,
        *(X, ROW, Y[0], Y[1], POSITIVE[0]),
    ),
    "interpolate": (A(ops.interpolate, (1, 1, 2, 1)), A(np.repeat, 2, 2), IMAGE),
    "interpolate linearly": (
        A(ops.interpolate, [1.9], "linear", coordinate_transformation_mode="align_corners"),
        lambda x: np.interp(np.arange(7) * 3 / (4 * 1.9 - 1), range(4), x),  # by the scale
        FOUR,
    ),
    "roi_align": (
        lambda x, i: ops.roi_align(x, popxl.constant([[0.0, 0, 4, 4]]), i, (2, 2), 0.5, 1),
        lambda x, _: windows(x[:, :, :3, :3], (2, 2)).mean((4, 5)),
        *(IMAGE, LABELS[1:]),
    ),
    "nll_loss": (ops.nll_loss, lambda p, i: -np.log(p[[0, 1], i]).mean(), PROBS, LABELS),
    "nll_loss, ignoring": (A(ops.nll_loss, 0), lambda p, _: -np.log(p[0, 2]), PROBS, LABELS),
    "nll_loss of logarithms": (
        A(ops.nll_loss, None, "none", True),
        lambda p, i: -p[[0, 1], i],
        *(X, LABELS),
    ),
}
FORWARD_ONLY = {
    "div of integers": (lambda x: x / 2, lambda x: np.trunc(x / 2).astype(int), INTS),
    "equal": (ops.equal, np.equal, INTS, INTS[0]),
    "greater": (ops.greater, np.greater, X, ROW),
    "logical_and": (lambda x, y: x & y, np.logical_and, INTS, FLAGS),
    "logical_or": (lambda x, y: x | y, np.logical_or, INTS * 0, FLAGS),
    "logical_not": (lambda x: ~x, np.logical_not, INTS),
    "reflected operators": (*[lambda x: (ROW @ (1 - 2 * x).T + 3 / x[0, 0]) * 2 ** x[0, 1]] * 2, X),
    "remainders": (lambda x: 9 % (-x % 4 + 5), lambda x: np.fmod(9, np.fmod(-x, 4) + 5), INTS),
    "a host operand takes the dtype": (lambda x: x * 0.5, lambda x: x * 0, INTS),
    **{n: (getattr(ops, n), getattr(np, n), ODD) for n in ("isnan", "isinf", "isfinite")},
    **{n: (getattr(ops, n), getattr(np, n), X * 3) for n in ("ceil", "floor")},
    "sign": (ops.sign, lambda _: [0.0, 1, -1, 0], ODD),
    "add_": (ops.add_, np.add, X, ROW),
    "scaled_add_": (A(ops.scaled_add_, 2.0), lambda x, y: 2 * x + y, X, Y.astype(np.float16)),
    "exp_": (ops.exp_, np.exp, X),
    "relu_": (ops.relu_, A(np.maximum, 0), X),
    "swish_": (ops.swish_, lambda x: x / (1 + np.exp(-x)), X),
    "gelu_": (ops.gelu_, gelu, X),
    "geluerf_": (ops.geluerf_, geluerf, X),
    "dynamic_update_": (
        A(ops.dynamic_update_, [0], [1], False),
        lambda x, _, y: patched(x, 2, y),
        *(FOUR, LABELS[0], ROW[0]),
    ),
    "increment_mod": (A(ops.increment_mod, 2, 3), lambda x: (x + 2) % 3, LABELS),
    "increment_mod_": (A(ops.increment_mod_, 0.5, 1), lambda x: (x + 0.5) % 1, POSITIVE),
    "argmax": (ops.argmax, A(np.argmax, 0), X),
    "argmin": (A(ops.argmin, -1, True), A(np.argmin, -1, keepdims=True), X),
    "topk's indices": (
        lambda x: ops.topk(x, 2, 0, True, True)[1],
        lambda x: np.argsort(-x)[:2],
        FOUR,
    ),
    "histogram": (A(ops.histogram, [2, 6], True), lambda _: np.array([1, 3, 2], np.uint32), INTS),
    "cast": (A(ops.cast, popxl.float16), lambda x: x.astype(np.float16), INTS),
    "matmul into float32": (
        A(ops.matmul, output_type=popxl.float32, partials_type=popxl.float32),
        lambda x, y: x.astype(float) @ y,
        *(X.astype(np.float16), ROW.astype(np.float16)),
    ),
    "onehot": (
        lambda i, values: ops.onehot(i, popxl.constant(3), values, 0),
        lambda i, values: values[np.eye(3, dtype=int)[i].T],
        *(LABELS, ROW[:2]),
    ),
    "init": (lambda: ops.init((2,), popxl.int8), lambda: np.zeros(2, np.int8)),
    "the gradient at the logits": (
        lambda p, i: ops.nll_loss_with_softmax_grad(p, i, 4)[1],
        lambda p, i: (p - np.eye(3)[i]) * 2,
        *(PROBS, LABELS),
    ),
    "its loss": (
        lambda p, i: ops.nll_loss_with_softmax_grad(p, i, reduction="sum")[0],
        lambda p, i: -np.log(p[[0, 1], i]).sum(),
        *(PROBS, LABELS),
    ),
}
CASES = SMOOTH | FORWARD_ONLY
PER_SESSION = 20  # one compilation serves this many cases


def weights(shape):
    return np.cos(np.arange(math.prod(shape))).reshape(shape)


def floats(operands):
    return [n for n, x in enumerate(operands) if x.dtype.kind == "f"]


@functools.cache
def results(batch):
    def one(name):
        function, _, *operands = CASES[name]
        tensors = [popxl.variable(x) for x in operands]
        if name in FORWARD_ONLY:
            return function(*tensors), ()
        return gradients(function, tensors, weights, floats(operands))

    names = list(CASES)[batch * PER_SESSION :][:PER_SESSION]
    return evaluate(lambda: {name: one(name) for name in names})


def central_differences(reference, operands, position):
    wide = [np.array(x, float if x.dtype.kind == "f" else None) for x in operands]
    x, slopes = wide[position], np.zeros(operands[position].shape)
    for index in np.ndindex(x.shape):
        for step in (1e-6, -1e-6):
            wide[position] = patched(x, index, x[index] + step)
            y = reference(*wide)
            slopes[index] += (y * weights(y.shape)).sum() / (2 * step)
    return slopes


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    _, reference, *operands = CASES[name]
    value, found = results(list(CASES).index(name) // PER_SESSION)[name]
    assert_same(value, reference(*operands))
    if name in SMOOTH:
        for position, gradient in zip(floats(operands), found, strict=True):
            assert_same(gradient, central_differences(reference, operands, position), 1e-4)


def test_the_strided_grouping_of_channels_is_an_option():
    def build():
        popxl.gir()._pb_ir.getSessionOptions().groupNormStridedChannelGrouping = True
        return ops.group_norm(*map(popxl.variable, (IMAGE, FOUR, FOUR)), 2)

    order = [0, 2, 1, 3]
    assert_same(evaluate(build)[:, order], group_norm(IMAGE[:, order], FOUR[order], FOUR[order], 2))
