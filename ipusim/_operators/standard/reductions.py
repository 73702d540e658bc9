"""Reductions, running totals and the softmax family."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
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


_REDUCTIONS: dict[str, Callable[[Any, Tensor, Axes], Tensor]] = {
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


def _register_reduction(op_type: str, function: Callable[[Any, Tensor, Axes], Tensor]) -> None:
    @operator(op_type, static=["axes"], folds=op_type != "ReduceLogSumExp")
    def reduce(
        node: Node, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = {normalize_axis(axis, x.ndim) for axis in ([] if axes is None else ints(axes))}
        over = tuple(sorted(chosen) if chosen or noop_with_empty_axes else range(x.ndim))
        result = function(node.xp, widened(x), over).astype(x.dtype)
        return node.xp.expand_dims(result, over) if keepdims else result


def _register_search(op_type: str, name: str) -> None:
    @operator(op_type, folds=True)
    def search(
        node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        find = getattr(node.xp, name)
        if select_last_index:
            return x.shape[axis] - 1 - find(node.xp.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))


def _register_running(op_type: str, function: Callable[..., Tensor], identity: int) -> None:
    @operator(op_type, static=["axis"])
    def running(
        node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
    ) -> Tensor:
        over = normalize_axis(axis, x.ndim)
        totals = function(jnp.asarray(widened(x)), over, reverse=bool(reverse)).astype(x.dtype)
        if not exclusive or not x.size:
            return totals
        shift = [(0, 0, 0)] * x.ndim
        shift[over] = (-1, 1, 0) if reverse else (1, -1, 0)
        return lax.pad(totals, np.array(identity, x.dtype), shift)


def _by_rows(
    function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int
) -> Tensor:
    """Before opset 13, a row is everything from `axis` on."""
    axis = normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    rows = x if opset >= 13 else x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if not x.size:
        return x
    return function(jnp.asarray(widened(rows)), axis).astype(x.dtype).reshape(x.shape)


softmax = functools.partial(_by_rows, jax.nn.softmax)


def _register_softmax(op_type: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(op_type)
    def normalize(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
        return _by_rows(function, x, axis, node.opset)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """Leaves the largest term's 1 out of the sum, so that a probability near 1 keeps its digits."""
    shifted = x - lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    is_largest = (shifted == 0).astype(x.dtype)
    ties = is_largest.sum(axis, keepdims=True) - 1
    return shifted - jnp.log1p((jnp.exp(shifted) - is_largest).sum(axis, keepdims=True) + ties)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], axis=axis)


@operator("LogCumSumExp")
def log_cumulative_sum_exp(node: Node, x: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    return lax.cumlogsumexp(jnp.asarray(widened(x)), axis).astype(x.dtype)


for _op_type, _function in _REDUCTIONS.items():
    _register_reduction(_op_type, _function)
_register_search("ArgMax", "argmax")
_register_search("ArgMin", "argmin")
_register_running("CumSum", lax.cumsum, 0)
_register_running("CumProd", lax.cumprod, 1)
_register_softmax("Softmax", jax.nn.softmax)
_register_softmax("LogSoftmax", log_softmax)
_register_softmax("Hardmax", _hardmax)
