"""Ops that the IPU plans whole: reductions, matmul, convolution, pooling, gather and scatter."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ipusim.ir.graph import Shape, Spec
from ipusim.ir.ops.registry import Family, define, require, require_axes, without

REDUCTIONS = ("add", "square_add", "mul", "max", "min", "log_add", "and", "or")
Padding = tuple[tuple[int, int], ...]


@define("reduce", Family.COMPUTE)
def _reduce(x: Spec, *, axes: Shape, op: str = "add") -> Spec:
    require(op in REDUCTIONS, f"op must be one of {REDUCTIONS}")
    require_axes(axes, len(x.shape))
    return Spec(without(x.shape, axes), x.dtype)


@define("arg_reduce", Family.COMPUTE)
def _arg_reduce(x: Spec, *, axis: int, op: str, dtype: np.dtype) -> Spec:
    require(op in ("max", "min"), 'op must be "max" or "min"')
    require_axes((axis,), len(x.shape))
    return Spec(without(x.shape, (axis,)), np.dtype(dtype))


@define("matmul", Family.COMPUTE)
def _matmul(
    lhs: Spec,
    rhs: Spec,
    *,
    contract: tuple[Shape, Shape],
    batch: tuple[Shape, Shape] = ((), ()),
    dtype: np.dtype | None = None,
    precision: Hashable = None,
) -> Spec:
    """`lax.dot_general`: the result has the batch axes, then the rest of lhs, then of rhs."""
    lhs_used, rhs_used = batch[0] + contract[0], batch[1] + contract[1]
    require_axes(lhs_used, len(lhs.shape))
    require_axes(rhs_used, len(rhs.shape))
    paired = [lhs.shape[axis] for axis in lhs_used]
    require(paired == [rhs.shape[axis] for axis in rhs_used], "paired axes differ in length")
    shape = (*paired[: len(batch[0])], *without(lhs.shape, lhs_used), *without(rhs.shape, rhs_used))
    return Spec(shape, lhs.dtype if dtype is None else np.dtype(dtype))


def window_shape(
    shape: Shape,
    window: Shape,
    strides: Shape,
    padding: Padding,
    input_dilation: Shape,
    window_dilation: Shape,
) -> Shape:
    """How many positions a sliding window takes along each axis."""
    positions = []
    for size, span, stride, pads, spread, gaps in zip(
        shape, window, strides, padding, input_dilation, window_dilation, strict=True
    ):
        require(min(stride, spread, gaps) > 0, "strides and dilations must be positive")
        room = (size and (size - 1) * spread + 1) + sum(pads) - (span and (span - 1) * gaps + 1)
        positions.append(max(room // stride + 1, 0))
    return tuple(positions)


@define("conv", Family.COMPUTE)
def _conv(
    lhs: Spec,
    rhs: Spec,
    *,
    lhs_spec: Shape,
    rhs_spec: Shape,
    out_spec: Shape,
    strides: Shape,
    padding: Padding,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    feature_groups: int = 1,
    batch_groups: int = 1,
    dtype: np.dtype | None = None,
    precision: Hashable = None,
) -> Spec:
    """`lax.conv_general_dilated`. A spec gives the positions of two axes, then the spatial ones:
    batch and channel for lhs and the result, output and input channel for rhs."""
    batch, channels, *field = (lhs.shape[axis] for axis in lhs_spec)
    filters, depth, *kernel = (rhs.shape[axis] for axis in rhs_spec)
    require(channels == depth * feature_groups, "input channels do not match the kernel's")
    require(filters % feature_groups == 0, "the groups do not divide the output channels")
    positions = window_shape(
        tuple(field), tuple(kernel), strides, padding, lhs_dilation, rhs_dilation
    )
    sizes = dict(zip(out_spec, (batch // batch_groups, filters, *positions), strict=True))
    shape = tuple(sizes[axis] for axis in sorted(sizes))
    return Spec(shape, lhs.dtype if dtype is None else np.dtype(dtype))


@define("pool", Family.COMPUTE)
def _pool(
    x: Spec,
    *,
    op: str,
    window: Shape,
    strides: Shape,
    padding: Padding,
    input_dilation: Shape,
    window_dilation: Shape,
) -> Spec:
    require(op in ("add", "max", "min"), 'op must be "add", "max" or "min"')
    shape = window_shape(x.shape, window, strides, padding, input_dilation, window_dilation)
    return Spec(shape, x.dtype)


@define("pool_grad", Family.COMPUTE)
def _pool_grad(
    gradient: Spec, x: Spec, *, op: str, window: Shape, strides: Shape, padding: Padding
) -> Spec:
    """Sends the gradient of each window of a max or min pool to the element that won."""
    require(op in ("max", "min"), 'op must be "max" or "min"')
    return x


@define("gather", Family.COMPUTE)
def _gather(
    table: Spec,
    indices: Spec,
    *,
    offset_dims: Shape,
    collapsed_slice_dims: Shape,
    start_index_map: Shape,
    slice_sizes: Shape,
    operand_batching_dims: Shape = (),
    start_indices_batching_dims: Shape = (),
    mode: str = "clip",
    fill_value: Hashable = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
) -> Spec:
    """`lax.gather`. The mode is "clip", "fill" or "promise_in_bounds"."""
    require(indices.dtype.kind in "iu", "indices must be integers")
    require(indices.shape[-1] == len(start_index_map), "the last axis of indices is one index")
    require(len(slice_sizes) == len(table.shape), "needs one slice size an axis")
    shape = list(indices.shape[:-1])
    window = without(slice_sizes, collapsed_slice_dims + operand_batching_dims)
    for axis, size in zip(offset_dims, window, strict=True):
        shape.insert(axis, size)
    return Spec(tuple(shape), table.dtype)


@define("scatter", Family.COMPUTE)
def _scatter(
    table: Spec,
    indices: Spec,
    updates: Spec,
    *,
    op: str,
    update_window_dims: Shape,
    inserted_window_dims: Shape,
    scatter_dims_to_operand_dims: Shape,
    operand_batching_dims: Shape = (),
    scatter_indices_batching_dims: Shape = (),
    mode: str = "fill",
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
) -> Spec:
    """`lax.scatter` and its reducing forms."""
    require(op in ("set", "add", "sub", "mul", "max", "min"), f"unknown op {op!r}")
    require(indices.dtype.kind in "iu", "indices must be integers")
    require(updates.dtype == table.dtype, "updates must have the table's type")
    lookups = without(updates.shape, update_window_dims)
    require(lookups == indices.shape[:-1], "needs one update an index")
    return table


@define("opaque", Family.COMPUTE)
def _opaque(
    *operands: Spec,
    name: str,
    function: Callable[..., Any],
    results: tuple[Spec, ...],
    params: tuple[tuple[str, Hashable], ...] = (),
    effects: bool = False,
    cycles: int | None = None,
) -> tuple[Spec, ...]:
    """Anything else: a JAX function from the operands to a sequence of results.

    `params` are its plain parameters, for printing and costing. `cycles` is its author's estimate.
    """
    return results
