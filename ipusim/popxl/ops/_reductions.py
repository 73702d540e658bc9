"""Ops that reduce or scan axes. An `axis` of None stands for all of them."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ipusim._graphcore.errors import BadValue
from ipusim._operators.graphcore.slopes import magnitude, with_whole_ties
from ipusim.popxl import dtypes
from ipusim.popxl._checks import check_operands
from ipusim.popxl._kernels import compute, compute_all
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.context import op_settings
from ipusim.popxl.ops._arithmetic import widened

Axes = tuple[int, ...]


def _reduction(
    name: str, type: str, reduce: Callable[[Array, Axes], Array]
) -> Callable[..., Tensor]:
    def kernel(x: Array, axis: int | Axes | None, keepdims: bool) -> Array:
        axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
        y = reduce(x, axes).astype(x.dtype)
        return jnp.expand_dims(y, axes) if keepdims else y

    def op(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        axes = tuple(axis) if isinstance(axis, Iterable) else axis
        return compute(type, kernel, t, axis=axes, keepdims=keepdims)

    op.__name__ = op.__qualname__ = name
    return op


def _median(x: Array, axes: Axes) -> Array:
    """Of an even count, the lower of the middle two."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    rows = jnp.moveaxis(x, axes, range(len(kept), x.ndim)).reshape(*kept, -1)
    return jnp.sort(rows)[..., (rows.shape[-1] - 1) // 2]


def _sum_of_squares(x: Array, axes: Axes | None = None) -> Array:
    return jnp.sum(jnp.square(widened(x)), axes)


sum = _reduction("sum", "ReduceSum", jnp.sum)
mean = _reduction("mean", "ReduceMean", jnp.mean)
prod = _reduction("prod", "ReduceProd", jnp.prod)
max = _reduction("max", "ReduceMax", with_whole_ties(jnp.max))
min = _reduction("min", "ReduceMin", with_whole_ties(jnp.min))
median = _reduction("median", "ReduceMedian", _median)
l1 = _reduction("l1", "ReduceL1", lambda x, axes: jnp.sum(magnitude(x), axes))
l2 = _reduction("l2", "ReduceL2", lambda x, axes: jnp.sqrt(_sum_of_squares(x, axes)))
logsum = _reduction("logsum", "ReduceLogSum", lambda x, axes: jnp.log(jnp.sum(widened(x), axes)))
logsumexp = _reduction("logsumexp", "ReduceLogSumExp", jax.nn.logsumexp)
sumsquare = _reduction("sumsquare", "ReduceSumSquare", _sum_of_squares)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("ArgMax", t, dim, keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("ArgMin", t, dim, keepdim)


def _position(type: str, t: Tensor, dim: int, keepdim: bool) -> Tensor:
    def kernel(x: Array, largest: bool, axis: int, keepdims: bool) -> Array:
        return (jnp.argmax if largest else jnp.argmin)(x, axis, keepdims=keepdims).astype(np.int32)

    arguments = {"largest": type == "ArgMax", "axis": dim, "keepdims": keepdim}
    return compute(type, kernel, t, result_dtypes=[dtypes.int32], **arguments)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    return compute("CumSum", lambda x, dim: jnp.cumsum(widened(x), dim).astype(x.dtype), t, dim=dim)


def lamb_square(t: Tensor) -> Tensor:
    """The sum of squares, as a float32 scalar."""
    return compute(
        "LambSquare",
        lambda x: _sum_of_squares(x.astype(np.float32)),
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
            "TopK", _top, t, k=k, axis=axis, largest=largest, result_dtypes=[t.dtype, dtypes.int32]
        )
    return values, indices


def _top(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    def reversed_order(y: Array) -> Array:
        return y if largest else -y if y.dtype.kind == "f" else ~y

    values, indices = lax.top_k(reversed_order(jnp.moveaxis(x, axis, -1)), k)
    return jnp.moveaxis(reversed_order(values), -1, axis), jnp.moveaxis(indices, -1, axis)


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
    return compute("Softmax", _softmax, t, axis=axis)


def _softmax(x: Array, axis: int) -> Array:
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    return jax.nn.softmax(widened(x), axes).astype(x.dtype)
