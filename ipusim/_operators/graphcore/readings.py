"""Standard operators as Graphcore's libraries compute them: at a kink, a tie or a stray index.

PopXL calls the functions, and PopART's evaluator reads `DIALECT` before the standard domain.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from onnx import GraphProto

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard import (
    control_flow,
    convolution,
    elementwise,
    indexing,
    linear,
    recurrent,
    reductions,
    resize,
)
from ipusim._operators.standard.reductions import Axes
from ipusim._operators.values import Tensor, narrow, normalize_axis, on_host, widened
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

DIALECT = "popart"

reading = functools.partial(operator, domain=DIALECT)


def magnitude(x: Array) -> Array:
    """`jnp.abs`, with a gradient of 0 at 0."""
    return jnp.abs(jnp.where(x == 0, lax.stop_gradient(x), x) if x.dtype.kind == "f" else x)


@jax.custom_jvp
def largest(*operands: Array) -> Array:
    return functools.reduce(jnp.maximum, operands)


@largest.defjvp
def _largest_slope(operands: Sequence[Array], slopes: Sequence[Array]) -> tuple[Array, Array]:
    """Every operand that ties with the winner gets the whole gradient."""
    y = largest(*operands)
    parts = (jnp.where(x == y, slope, 0) for x, slope in zip(operands, slopes, strict=True))
    return y, functools.reduce(jnp.add, parts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(op_type: str, axes: Axes, x: Array) -> Array:
    return jnp.max(x, axes) if op_type == "ReduceMax" else jnp.min(x, axes)


@_extreme.defjvp
def _extreme_slope(op_type: str, axes: Axes, xs: Any, slopes: Any) -> tuple[Array, Array]:
    """Every element that ties with the winner gets the whole gradient."""
    y = _extreme(op_type, axes, xs[0])
    return y, jnp.where(xs[0] == jnp.expand_dims(y, axes), slopes[0], 0).sum(axes)


def reduce(op_type: str, x: Array, axes: Axes, keepdims: int) -> Array:
    if op_type == "ReduceL1":
        return reductions.reduce("ReduceSum", magnitude(x), axes, keepdims)
    if op_type in ("ReduceMax", "ReduceMin"):
        y = _extreme(op_type, axes, x)
        return jnp.expand_dims(y, axes) if keepdims else y
    return reductions.reduce(op_type, x, axes, keepdims)


def sign(x: Tensor, xp: Any = jnp) -> Tensor:
    """It is 0 for NaN."""
    return xp.where(xp.isnan(x), 0, xp.sign(x)) if is_float(x.dtype) else xp.sign(x)


def _trains(node: Node, *inputs: Tensor) -> bool:
    """Whether a gradient may pass, which is all that sets these readings apart at a kink."""
    varies = any(not on_host(x) and is_float(x.dtype) and x.size for x in inputs)
    return varies and node.evaluator.training


reading("Abs", folds=True)(lambda node, x: magnitude(x) if _trains(node, x) else node.xp.abs(x))
reading("Sign", folds=True)(lambda node, x: sign(x, node.xp))


@reading("Max", "Min", folds=True, narrows=False)
def _elementwise_extreme(node: Node, *operands: Tensor) -> Tensor:
    if not _trains(node, *operands):
        return elementwise.extreme(node, *operands)
    xs = narrow(list(operands))
    return largest(*xs) if node.op_type == "Max" else -largest(*(-x for x in xs))


@reading("ReduceL1", "ReduceMax", "ReduceMin", static=["axes"], folds=True)
def _reduction(
    node: Node, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    over = reductions.reduced_axes(x, axes, noop_with_empty_axes)
    if _trains(node, x):
        return reduce(node.op_type, x, over, keepdims)
    return reductions.reduce(node.op_type, x, over, keepdims, node.xp)


@reading("Softmax", "LogSoftmax")
def _normalize_rows(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Before opset 11 a softmax may flatten from beyond the last axis, as for a vector."""
    if node.opset < 11 and (1 if axis is None else axis) == x.ndim:
        return reductions.normalize_rows(node, x[..., None], axis=axis)[..., 0]
    return reductions.normalize_rows(node, x, axis=axis)


@reading("Resize", static=["scales"])
def _resize_10(node: Node, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    """Opset 10 leaves the places open. PopART takes PyTorch's for the nearest, else opset 11's."""
    return resize.resize(node, x, scales=scales, mode=mode, nearest_mode="pytorch", as_graphcore=1)


@reading("Resize", since=11, static=["roi", "scales", "sizes"])
def _resize(
    node: Node,
    x: Tensor,
    roi: Tensor = None,
    scales: Tensor = None,
    sizes: Tensor = None,
    **attributes: Any,
) -> Tensor:
    by_scales = sizes is None or not sizes.size
    return resize.resize(node, x, roi, scales, sizes, as_graphcore=by_scales, **attributes)


@reading("OneHot", static=["depth"])
def _one_hot(
    node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    """A negative index does not count from the end."""
    classes = node.allocate([*indices.shape, int(depth.item())])[-1]
    return indexing.one_hot(indices, values, classes, axis)


@reading("Mul", since=7, folds=True)
def _multiply(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """Halves that are scaled by one float32 stay halves."""
    node.allocate(jnp.broadcast_shapes(a.shape, b.shape))
    for halves, factor in ((a, b), (b, a)):
        if (halves.dtype, factor.dtype, factor.size) == (np.float16, np.float32, 1):
            return node.xp.multiply(widened(halves), factor).astype(np.float16)
    return node.xp.multiply(a, b)


@reading("Scatter", "ScatterElements")
def _scatter(node: Node, x: Tensor, indices: Tensor, updates: Tensor, **attributes: Any) -> Tensor:
    """As in PyTorch, only the corner of the updates that the indices cover is used."""
    if indices.ndim == updates.ndim and indices.shape != updates.shape:
        updates = updates[tuple(map(slice, indices.shape))]
    return indexing.scatter_elements(node, x, indices, updates, **attributes)


@reading("Gemm")
def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor = None, **attributes: Any) -> Tensor:
    """It is a MatMul and an Add, so what is not transposed may have any rank."""
    if a.ndim == b.ndim == 2 and (c is None or c.ndim <= 2):
        return linear.gemm(node, a, b, c, **attributes)
    a = lax.transpose(a, (1, 0)) if attributes.get("transA") else a
    b = lax.transpose(b, (1, 0)) if attributes.get("transB") else b
    y = jnp.matmul(a, b) * attributes.get("alpha", 1)
    return (y if c is None else y + jnp.multiply(c, attributes.get("beta", 1))).astype(a.dtype)


@reading("ConvTranspose")
def _conv_transpose(*operands: Tensor, auto_pad: str = "NOTSET", **attributes: Any) -> Tensor:
    """To reach `output_shape`, an odd element is cut from the other end than ONNX's."""
    if attributes.get("output_shape"):
        auto_pad = "SAME_LOWER" if auto_pad == "SAME_UPPER" else "SAME_UPPER"
    return convolution.conv_transpose(*operands, auto_pad=auto_pad, **attributes)


@reading("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor = None,
    lengths: Tensor = None,
    *rest: Tensor,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """PopART's two LSTMs agree to the bit, with or without lengths, so all take one form here."""
    if bias is not None:
        total = jnp.add(*jnp.split(bias, 2, -1))
        bias = jnp.concatenate([total, jnp.zeros_like(total)], -1)
    if lengths is None and not attributes.get("layout"):
        lengths = np.full(x.shape[1], len(x), np.int32)
    return recurrent.lstm(x, w, r, bias, lengths, *rest, **attributes)


@reading("Scan", since=9, narrows=False)
def _scan(
    node: Node, *operands: Tensor, body: GraphProto, num_scan_inputs: int, **attributes: Any
) -> tuple[Tensor, ...]:
    """A vector is read in rows of one element, and the results are joined rather than stacked.

    A body that declares the shapes of its rows, as an exported one does, gets ONNX's meaning.
    So does one that cannot run in any other.
    """
    carried = len(operands) - num_scan_inputs
    scan = functools.partial(control_flow.scan, node, body=body, num_scan_inputs=num_scan_inputs)
    if not any(info.type.tensor_type.HasField("shape") for info in body.input[carried:]):
        with contextlib.suppress(TypeError, Error):
            return _joining_scan(scan, operands[:carried], operands[carried:], **attributes)
    return scan(*operands, **attributes)


def _joining_scan(
    scan: Callable[..., tuple[Tensor, ...]],
    state: Sequence[Tensor],
    scanned: Sequence[Tensor],
    scan_input_axes: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    **directions: Any,
) -> tuple[Tensor, ...]:
    axes = list(map(normalize_axis, scan_input_axes, (x.ndim for x in scanned)))
    rows = (x[:, None] if x.ndim == 1 else x for x in scanned)
    results = scan(*state, *rows, scan_input_axes=axes, **directions)
    stacks = results[len(state) :]
    return *results[: len(state)], *map(_joined, stacks, scan_output_axes or [0] * len(stacks))


def _joined(stack: Tensor, axis: int) -> Tensor:
    if stack.ndim == 1:
        return stack
    axis = normalize_axis(axis, stack.ndim - 1)
    return lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)
