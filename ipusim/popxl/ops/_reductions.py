"""Ops that reduce or scan axes. An `axis` of None stands for all of them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from ipusim._graphcore.errors import BadValue
from ipusim._operators.graphcore import indexing, readings
from ipusim._operators.standard import reductions
from ipusim._operators.standard.indexing import top_k
from ipusim._operators.values import widened
from ipusim.popxl import dtypes
from ipusim.popxl._checks import check_operands
from ipusim.popxl._kernels import compute, compute_all
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.context import op_settings


def _reduction(name: str, type: str) -> Callable[..., Tensor]:
    def op(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        axes = tuple(axis) if isinstance(axis, Iterable) else axis
        return compute(type, _reduced, t, op_type=type, axis=axes, keepdims=keepdims)

    op.__name__ = op.__qualname__ = name
    return op


def _reduced(x: Array, op_type: str, axis: Any, keepdims: bool) -> Array:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if op_type == "ReduceMedian":
        return indexing.median(x, axes=axes, keepdims=keepdims)[0]
    return readings.reduce(op_type, x, axes, keepdims)


sum = _reduction("sum", "ReduceSum")
mean = _reduction("mean", "ReduceMean")
prod = _reduction("prod", "ReduceProd")
max = _reduction("max", "ReduceMax")
min = _reduction("min", "ReduceMin")
median = _reduction("median", "ReduceMedian")
l1 = _reduction("l1", "ReduceL1")
l2 = _reduction("l2", "ReduceL2")
logsum = _reduction("logsum", "ReduceLogSum")
logsumexp = _reduction("logsumexp", "ReduceLogSumExp")
sumsquare = _reduction("sumsquare", "ReduceSumSquare")


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("ArgMax", jnp.argmax, t, axis=dim, keepdims=keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("ArgMin", jnp.argmin, t, axis=dim, keepdims=keepdim)


def _position(type: str, find: Callable[..., Array], t: Tensor, **arguments: Any) -> Tensor:
    def kernel(x: Array, find: Callable[..., Array], **arguments: Any) -> Array:
        return find(x, **arguments).astype(np.int32)

    return compute(type, kernel, t, find=find, result_dtypes=[dtypes.int32], **arguments)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    return compute("CumSum", lambda x, dim: jnp.cumsum(widened(x), dim).astype(x.dtype), t, dim=dim)


def lamb_square(t: Tensor) -> Tensor:
    """The sum of squares, as a float32 scalar."""
    return compute(
        "LambSquare",
        lambda x: jnp.sum(jnp.square(x.astype(np.float32))),
        t,
        result_dtypes=[dtypes.float32],
    )


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The values and their int32 indices. They come sorted whether or not that is asked for."""
    check_operands("TopK", [t])
    with op_settings(available_memory_proportion=available_memory_proportion):
        values, indices = compute_all(
            "TopK", top_k, t, k=k, axis=axis, largest=largest, result_dtypes=[t.dtype, dtypes.int32]
        )
    return values, indices


def histogram(t: Tensor, levels: Sequence[float], absolute_of_input: bool) -> Tensor:
    """The uint32 counts of `len(levels) + 1` bins. A level belongs to the bin above it."""
    levels = [float(level) for level in levels]
    if any(low >= high for low, high in itertools.pairwise(levels)):
        raise BadValue(f"The levels of a histogram must be strictly increasing, not {levels}.")
    arguments = {"levels": levels, "absolute": absolute_of_input}
    return compute("Histogram", _counts, t, result_dtypes=[dtypes.uint32], **arguments)


def _counts(x: Array, levels: Sequence[float], absolute: bool) -> Array:
    values = (jnp.abs(x) if absolute else x).reshape(-1, 1).astype(np.float32)
    below = jnp.sum(values < np.array(levels, np.float32), 0, np.uint32)
    return jnp.diff(below, prepend=np.uint32(0), append=np.uint32(x.size))


def softmax(t: Tensor, axis: int) -> Tensor:
    """Normalises over `axis` and all later axes together."""
    return compute("Softmax", reductions.softmax, t, axis=axis, opset=11)
