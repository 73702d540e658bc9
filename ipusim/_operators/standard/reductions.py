"""Reductions, running totals and the softmax family."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.elementwise import rounded_once
from ipusim._operators.values import (
    Tensor,
    extreme_value,
    ints,
    is_integer,
    normalize_axis,
    widened,
)

Axes = tuple[int, ...]


def _mean(xp: Any, x: Tensor, axes: Axes) -> Tensor:
    if not is_integer(x.dtype):
        return xp.mean(x, axes)
    total = xp.sum(x, axes)
    return xp.sign(total) * (xp.abs(total) // math.prod(x.shape[axis] for axis in axes))


def _log_sum_exp(xp: Any, x: Tensor, axes: Axes) -> Tensor:
    return jax.nn.logsumexp(x.astype(float) if is_integer(x.dtype) else x, axes)


def _extreme(name: str) -> Callable[[Any, Tensor, Axes], Tensor]:
    def reduce(xp: Any, x: Tensor, axes: Axes) -> Tensor:
        if x.size:
            return getattr(xp, name)(x, axes)
        return getattr(xp, name)(x, axes, initial=extreme_value(x.dtype, highest=name == "min"))

    return reduce


REDUCTIONS: dict[str, Callable[[Any, Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda xp, x, axes: xp.sum(xp.abs(x), axes),
    "ReduceL2": lambda xp, x, axes: xp.sqrt(xp.sum(x * x, axes)),
    "ReduceLogSum": lambda xp, x, axes: xp.log(xp.sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _extreme("max"),
    "ReduceMean": _mean,
    "ReduceMin": _extreme("min"),
    "ReduceProd": lambda xp, x, axes: xp.prod(x, axes),
    "ReduceSum": lambda xp, x, axes: xp.sum(x, axes),
    "ReduceSumSquare": lambda xp, x, axes: xp.sum(x * x, axes),
}


def reduce(op_type: str, x: Tensor, axes: Axes, keepdims: int, xp: Any = jnp) -> Tensor:
    result = REDUCTIONS[op_type](xp, widened(x), axes).astype(x.dtype)
    return xp.expand_dims(result, axes) if keepdims else result


def reduced_axes(x: Tensor, axes: Any, noop_with_empty_axes: int = 0) -> Axes:
    chosen = {normalize_axis(axis, x.ndim) for axis in ([] if axes is None else ints(axes))}
    return tuple(sorted(chosen) if chosen or noop_with_empty_axes else range(x.ndim))


@operator("ReduceLogSumExp", static=["axes"])
@operator(*REDUCTIONS.keys() - {"ReduceLogSumExp"}, static=["axes"], folds=True)
def reduction(
    node: Node, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    return reduce(node.op_type, x, reduced_axes(x, axes, noop_with_empty_axes), keepdims, node.xp)


@operator("ArgMax", "ArgMin", folds=True)
def search(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    find = getattr(node.xp, node.op_type.lower())
    if select_last_index:
        return x.shape[axis] - 1 - find(node.xp.flip(x, axis), axis, keepdims=bool(keepdims))
    return find(x, axis, keepdims=bool(keepdims))


def running_total(
    x: Tensor, axis: Any, reverse: int = 0, function: Callable[..., Tensor] = lax.cumsum
) -> Tensor:
    return rounded_once(function, x, axis=normalize_axis(axis, x.ndim), reverse=bool(reverse))


@operator("CumSum", "CumProd", static=["axis"])
def running(node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    function, identity = (lax.cumsum, 0) if node.op_type == "CumSum" else (lax.cumprod, 1)
    totals = running_total(x, axis, reverse, function)
    if not exclusive or not x.size:
        return totals
    shift = [(0, 0, 0)] * x.ndim
    shift[normalize_axis(axis, x.ndim)] = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(totals, np.array(identity, x.dtype), shift)


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return running_total(x, axis, function=lax.cumlogsumexp)


def softmax(
    x: Tensor, axis: int | None, opset: int, function: Callable[..., Tensor] = jax.nn.softmax
) -> Tensor:
    """`function` of each row. Before opset 13, a row is everything from `axis` on."""
    axis = normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    rows = x if opset >= 13 else x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if not x.size:
        return x
    return rounded_once(function, rows, axis=axis).reshape(x.shape)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """Leaves the largest term's 1 out of the sum, so that a probability near 1 keeps its digits."""
    shifted = x - lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    is_largest = (shifted == 0).astype(x.dtype)
    ties = is_largest.sum(axis, keepdims=True) - 1
    return shifted - jnp.log1p((jnp.exp(shifted) - is_largest).sum(axis, keepdims=True) + ties)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], axis=axis)


_BY_ROWS: dict[str, Any] = {
    "Softmax": jax.nn.softmax,
    "LogSoftmax": log_softmax,
    "Hardmax": _hardmax,
}


@operator(*_BY_ROWS)
def normalize_rows(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    return softmax(x, axis, node.opset, _BY_ROWS[node.op_type])
