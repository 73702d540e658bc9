"""Operators that move, pick or order elements."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.graphcore.domain import graphcore
from ipusim._operators.node import Node
from ipusim._operators.scatter_reduce import scatter_reduce
from ipusim._operators.standard import indexing, shapes
from ipusim._operators.standard.reductions import reduced_axes
from ipusim._operators.values import Tensor, is_integer, normalize_axis
from ipusim.ir.errors import Error

_SCATTER_TYPES = ("float32", "float16", "int32", "uint32")

graphcore("Reshape", static=["shape"], folds=True)(shapes.reshape)
graphcore("Slice", folds=True)(shapes.slice_tensor)
graphcore("DepthToSpace")(shapes.depth_to_space)


@graphcore("Subsample")
def subsample(x: Tensor, *, strides: Sequence[int]) -> Tensor:
    if len(strides) > x.ndim or min(strides, default=1) < 1:
        raise Error(f"the strides {list(strides)} must be positive, and at most one for each axis")
    return lax.slice(x, [0] * x.ndim, x.shape, [*strides, *[1] * (x.ndim - len(strides))])


@graphcore("Reverse")
def reverse(x: Tensor, *, dimensions: Sequence[int] = ()) -> Tensor:
    axes = [normalize_axis(axis, x.ndim) for axis in dimensions]
    if len(set(axes)) < len(axes):
        raise Error(f"the dimensions {list(dimensions)} name an axis twice")
    return lax.rev(x, axes)


def _window(
    x: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], noOverlap: int = 0
) -> tuple[list[Any], list[int]]:
    """The start and the size, along every axis, of a dynamic slice."""
    if not len(axes) == len(sizes) == index.size:
        raise Error(f"it has {len(axes)} axes, {len(sizes)} sizes and {index.size} indices")
    starts: list[Any] = [np.int32(0)] * x.ndim
    shape = list(x.shape)
    for axis, start, size in zip(axes, index.astype(np.int32).ravel(), sizes, strict=True):
        axis = normalize_axis(axis, x.ndim)
        starts[axis], shape[axis] = start, size
    return starts, shape


@graphcore("DynamicSlice")
def dynamic_slice(x: Tensor, index: Tensor, like: Tensor = None, **window: Any) -> Tensor:
    """A start is clamped so that the window fits. A negative one does not count from the end."""
    part = lax.dynamic_slice(x, *_window(x, index, **window), allow_negative_indices=False)
    return part if like is None else part.reshape(like.shape)


@graphcore("DynamicUpdate")
def dynamic_update(x: Tensor, index: Tensor, patch: Tensor, **window: Any) -> Tensor:
    starts, shape = _window(x, index, **window)
    return lax.dynamic_update_slice(x, patch.reshape(shape), starts, allow_negative_indices=False)


@graphcore("DynamicAdd")
def dynamic_add(x: Tensor, index: Tensor, patch: Tensor, **window: Any) -> Tensor:
    part = dynamic_slice(x, index, **window)
    return dynamic_update(x, index, part + patch.reshape(part.shape), **window)


@graphcore("DynamicZero")
def dynamic_zero(x: Tensor, index: Tensor, **window: Any) -> Tensor:
    _, shape = _window(x, index, **window)
    return dynamic_update(x, index, jnp.zeros(shape, x.dtype), **window)


def take(
    x: Tensor, indices: Tensor, axis: int, groups: int = 1, zero_outside: bool = False
) -> Tensor:
    """`np.take`, for each of the `groups` on axis 0. Indices outside clamp, or else give zeros."""
    axis = normalize_axis(axis, x.ndim)
    if groups != 1:
        if axis == 0 or not x.shape[:1] == indices.shape[:1] == (groups,):
            raise Error(f"axis 0 of both inputs must hold the {groups} groups, and not be gathered")
        return jax.vmap(lambda rows, own: take(rows, own, axis - 1, 1, zero_outside))(x, indices)
    taken = jnp.take(x, indices, axis, mode="clip")
    if not zero_outside:
        return taken
    inside = indices.astype(np.uint32) < x.shape[axis]
    inside = inside.reshape(indices.shape + (1,) * (x.ndim - axis - 1))
    return jnp.where(inside, taken, x.dtype.type(0))


@graphcore("GroupedGather")
def grouped_gather(
    node: Node, x: Tensor, indices: Tensor, *, axis: int = 0, group_size: int = 1
) -> Tensor:
    if group_size == 1:
        return indexing.gather(node, x, indices, axis=axis)
    size = x.shape[normalize_axis(axis, x.ndim)]
    return take(x, indexing.positions(node, indices, size), axis, group_size)


@graphcore("ScatterReduce")
def scatter(
    data: Tensor,
    indices: Tensor,
    initial: Tensor = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
    group_size: int = 1,
    enable_index_broadcast: int = 1,
) -> Tensor:
    if axis_size < 1:
        raise Error(f"axis_size must be at least 1, not {axis_size}")
    if enable_index_broadcast not in (0, 1):
        raise Error(f"enable_index_broadcast is 0 or 1, not {enable_index_broadcast}")
    if enable_index_broadcast and indices.shape == (1,) != data.shape:
        raise Error(
            f"a single index for data of shape {list(data.shape)} counts as a partial broadcast. "
            "Give the indices the shape of the data"
        )
    needs_start = initial is None and reduction in ("max", "min", "mul")
    if needs_start and data.dtype.name not in _SCATTER_TYPES:
        raise Error(
            f"without initial values, {reduction} takes one of {', '.join(_SCATTER_TYPES)}, and "
            f"not {data.dtype}"
        )
    return graphcore_scatter_reduce(
        data,
        indices,
        size=axis_size if initial is None else None,
        axis=axis,
        reduction=reduction,
        initial=initial,
        group_size=group_size,
        broadcast_index=bool(enable_index_broadcast),
    )


def graphcore_scatter_reduce(data: Tensor, indices: Tensor, initial: Tensor, **rest: Any) -> Tensor:
    """Under "none", PopART gives a slot's gradient to all that were sent there, as for a sum."""

    def scattered(data: Tensor, indices: Tensor, initial: Tensor, **changes: Any) -> Tensor:
        return scatter_reduce(data, indices, initial=initial, **rest | changes)

    if rest["reduction"] != "none" or not jnp.issubdtype(data.dtype, jnp.floating):
        return scattered(data, indices, initial)

    def slope(primals: Any, tangents: Any) -> Any:
        data, indices, initial = primals

        def with_that_slope(sent: Tensor, start: Tensor) -> Tensor:
            if start is None:
                return scattered(sent, indices, None, reduction="sum")
            total = scattered(sent, indices, jnp.zeros_like(start), reduction="sum")
            return total + scattered(jnp.zeros_like(sent), indices, start)

        return scattered(*primals), jax.jvp(with_that_slope, (data, initial), tangents[::2])[1]

    function = jax.custom_jvp(lambda *operands: scattered(*operands))
    function.defjvp(slope)
    return function(data, indices, initial)


@graphcore("Sort")
def sort(
    x: Tensor, *, axis: int = -1, descending: int = 0, stable: int = 0
) -> tuple[Tensor, Tensor]:
    axis = normalize_axis(axis, x.ndim)
    order = jnp.argsort(lax.stop_gradient(x), axis, descending=bool(descending), dtype=np.int32)
    return jnp.take_along_axis(x, order, axis, mode="clip"), order


@graphcore("ReduceMedian")
def median(x: Tensor, *, axes: Any = None, keepdims: int = 1) -> tuple[Tensor, ...]:
    """The lower median, and its position among the reduced elements."""
    over = reduced_axes(x, axes, noop_with_empty_axes=axes is not None)
    kept = [axis for axis in range(x.ndim) if axis not in over]
    count = math.prod(x.shape[axis] for axis in over)
    rows = jnp.transpose(x, [*kept, *over]).reshape(*(x.shape[axis] for axis in kept), count)
    middles = (each[..., (count - 1) // 2] for each in sort(rows))
    return tuple(jnp.expand_dims(each, over) if keepdims else each for each in middles)


@graphcore("Bucketize")
def bucketize(x: Tensor, boundaries: Tensor, *, right: int = 0) -> Tensor:
    if boundaries.ndim != 1:
        raise Error(f"the boundaries must be a vector, not of shape {boundaries.shape}")
    common = np.int32 if is_integer(x.dtype) and is_integer(boundaries.dtype) else np.float32
    values, edges = jnp.asarray(x, common), jnp.asarray(boundaries, common)
    # A bisection, which also settles where NaN goes (last) and what unsorted boundaries give.
    low, high = jnp.zeros(x.shape, np.int32), jnp.full(x.shape, len(edges), np.int32)
    for _ in range(len(edges).bit_length()):
        middle = (low + high) >> 1
        edge = jnp.take(edges, middle, mode="clip")
        is_before = (edge > values if right else edge >= values) | (low == high)
        low, high = jnp.where(is_before, low, middle + 1), jnp.where(is_before, middle, high)
    return low
