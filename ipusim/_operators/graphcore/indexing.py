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
from ipusim._operators.values import Tensor, ints, is_integer, normalize_axis
from ipusim.ir.errors import Error

_SCATTER_TYPES = ("float32", "float16", "int32", "uint32")

graphcore("Reshape", static=["shape"], folds=True)(shapes.reshape)
graphcore("Slice", folds=True)(shapes.slice_tensor)
graphcore("DepthToSpace")(shapes.depth_to_space)


@graphcore("Subsample")
def subsample(node: Node, x: Tensor, *, strides: Sequence[int]) -> Tensor:
    if len(strides) > x.ndim or min(strides, default=1) < 1:
        raise Error(f"the strides {list(strides)} must be positive, and at most one for each axis")
    return lax.slice(x, [0] * x.ndim, x.shape, [*strides, *[1] * (x.ndim - len(strides))])


@graphcore("Reverse")
def reverse(node: Node, x: Tensor, *, dimensions: Sequence[int] = ()) -> Tensor:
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
    shape, flat = list(x.shape), jnp.ravel(index).astype(np.int32)
    for position, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        axis = normalize_axis(axis, x.ndim)
        starts[axis], shape[axis] = flat[position], size
    return starts, shape


@graphcore("DynamicSlice")
def dynamic_slice(
    node: Node, x: Tensor, index: Tensor, like: Tensor = None, **window: Any
) -> Tensor:
    part = lax.dynamic_slice(x, *_window(x, index, **window))
    return part if like is None else part.reshape(like.shape)


@graphcore("DynamicUpdate")
def dynamic_update(node: Node, x: Tensor, index: Tensor, patch: Tensor, **window: Any) -> Tensor:
    starts, shape = _window(x, index, **window)
    return lax.dynamic_update_slice(x, jnp.reshape(patch, shape), starts)


@graphcore("DynamicAdd")
def dynamic_add(node: Node, x: Tensor, index: Tensor, patch: Tensor, **window: Any) -> Tensor:
    starts, shape = _window(x, index, **window)
    total = lax.dynamic_slice(x, starts, shape) + jnp.reshape(patch, shape)
    return lax.dynamic_update_slice(x, total, starts)


@graphcore("DynamicZero")
def dynamic_zero(node: Node, x: Tensor, index: Tensor, **window: Any) -> Tensor:
    starts, shape = _window(x, index, **window)
    return lax.dynamic_update_slice(x, jnp.zeros(shape, x.dtype), starts)


@graphcore("GroupedGather")
def grouped_gather(
    node: Node, x: Tensor, indices: Tensor, *, axis: int = 0, group_size: int = 1
) -> Tensor:
    if group_size == 1:
        return indexing.gather(node, x, indices, axis=axis)
    axis = normalize_axis(axis, x.ndim)
    if axis == 0 or not x.shape[:1] == indices.shape[:1] == (group_size,):
        raise Error(f"axis 0 of both inputs must hold the {group_size} groups, and not be gathered")
    indices = indexing.positions(node, indices, x.shape[axis])
    return jax.vmap(lambda rows, own: jnp.take(rows, own, axis - 1, mode="clip"))(x, indices)


@graphcore("ScatterReduce")
def scatter(
    node: Node,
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
    return scatter_reduce(
        data,
        indices,
        size=axis_size if initial is None else None,
        axis=axis,
        reduction=reduction,
        initial=initial,
        group_size=group_size,
        broadcast_index=bool(enable_index_broadcast),
    )


@graphcore("Sort")
def sort(
    node: Node, x: Tensor, *, axis: int = -1, descending: int = 0, stable: int = 0
) -> tuple[Tensor, Tensor]:
    axis = normalize_axis(axis, x.ndim)
    order = jnp.argsort(lax.stop_gradient(x), axis, descending=bool(descending), dtype=np.int32)
    return jnp.take_along_axis(x, order, axis, mode="clip"), order


@graphcore("ReduceMedian")
def median(node: Node, x: Tensor, *, axes: Any = None, keepdims: int = 1) -> tuple[Tensor, ...]:
    """The lower median, and its position among the reduced elements."""
    over = sorted(
        {normalize_axis(a, x.ndim) for a in (range(x.ndim) if axes is None else ints(axes))}
    )
    kept = [axis for axis in range(x.ndim) if axis not in over]
    count = math.prod(x.shape[axis] for axis in over)
    rows = jnp.transpose(x, kept + over).reshape(*(x.shape[axis] for axis in kept), count)
    middles = (each[..., (count - 1) // 2] for each in sort(node, rows))
    return tuple(jnp.expand_dims(each, over) if keepdims else each for each in middles)


@graphcore("Bucketize")
def bucketize(node: Node, x: Tensor, boundaries: Tensor, *, right: int = 0) -> Tensor:
    if boundaries.ndim != 1:
        raise Error(f"the boundaries must be a vector, not of shape {boundaries.shape}")
    common = np.int32 if is_integer(x.dtype) and is_integer(boundaries.dtype) else np.float32
    values, edges = jnp.asarray(x, common)[..., None], jnp.asarray(boundaries, common)
    return jnp.sum(edges <= values if right else edges < values, -1, dtype=np.int32)
