"""Standard operators as Graphcore's libraries compute them: at a kink, a tie or a stray index.

PopXL calls the functions, and PopART's evaluator reads `DIALECT` before the standard domain.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard import elementwise, indexing, reductions, resize
from ipusim._operators.standard.reductions import Axes
from ipusim._operators.values import Tensor, narrow, on_host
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
def _resize(node: Node, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    """Opset 10 leaves the rounding open, and PopART takes PyTorch's."""
    if mode == "nearest":
        return resize.resize(node, x, scales=scales, nearest_mode="pytorch")
    return resize.upsample(node, x, scales, mode=mode)


reading("Resize", since=11, static=["roi", "scales", "sizes"])(resize.resize)


@reading("OneHot", static=["depth"])
def _one_hot(
    node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    """A negative index does not count from the end."""
    classes = node.allocate([*indices.shape, int(depth.item())])[-1]
    return indexing.one_hot(indices, values, classes, axis)
