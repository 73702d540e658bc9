"""Ops whose indices are tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index

from ipusim._graphcore.errors import popart_exception
from ipusim._operators.scatter_reduce import scatter_reduce
from ipusim.popxl._checks import check_operands
from ipusim.popxl._kernels import compute, overwrite
from ipusim.popxl._tensor import Tensor
from ipusim.popxl._variables import Constant, Variable
from ipusim.popxl.context import op_settings


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    """`index` holds a start for each of `axes`. Gradients are right whatever `no_overlap` is."""
    return compute("DynamicSlice", _read_window, t, index, axes=axes, sizes=sizes)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    return compute("DynamicUpdate", _write_window, t, index, t_update, axes=axes, sizes=sizes)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    window = {"axes": axes, "sizes": sizes}
    return overwrite("DynamicUpdateInplace", _write_window, t, index, t_update, **window)


def _window(x: Array, index: Array, axes: Sequence[int], sizes: Sequence[int]) -> tuple[Any, Any]:
    starts: list[Any] = [np.int32(0)] * x.ndim
    shape = list(x.shape)
    for axis, start, size in zip(axes, index.astype(np.int32).ravel(), sizes, strict=True):
        starts[axis], shape[axis] = start, size
    return starts, shape


def _read_window(x: Array, index: Array, **window: Any) -> Array:
    return lax.dynamic_slice(x, *_window(x, index, **window), allow_negative_indices=False)


def _write_window(x: Array, index: Array, patch: Array, **window: Any) -> Array:
    starts, shape = _window(x, index, **window)
    return lax.dynamic_update_slice(x, patch.reshape(shape), starts, allow_negative_indices=False)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """`np.take`. With `zero_OOR`, an index that is negative or too large gives zeros."""
    with op_settings(available_memory_proportion=available_memory_proportion):
        return compute("Gather", _take, t, indices, axis=axis, zero_outside=zero_OOR)


def tied_gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """`gather`, of a table that a matmul reads too."""
    return gather(t, indices, axis, available_memory_proportion, zero_OOR)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """With several groups, axis 0 of both operands is a batch of independent gathers."""
    if group_size == 1:
        return gather(t, indices, axis, available_memory_proportion, zero_OOR)
    arguments = {"axis": axis, "groups": group_size, "zero_outside": zero_OOR}
    with op_settings(available_memory_proportion=available_memory_proportion):
        return compute("GroupedGather", _take_by_group, t, indices, **arguments)


def _take(x: Array, indices: Array, axis: int, zero_outside: bool) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.dtype.kind == "i" and not zero_outside:
        indices = indices.astype(np.int32)
        indices = jnp.where(indices < 0, indices + x.shape[axis], indices)
    taken = jnp.take(x, indices, axis, mode="clip")
    if not zero_outside:
        return taken
    inside = indices.astype(np.uint32) < x.shape[axis]
    return jnp.where(
        inside.reshape(indices.shape + (1,) * (x.ndim - axis - 1)), taken, x.dtype.type(0)
    )


def _take_by_group(x: Array, indices: Array, axis: int, groups: int, zero_outside: bool) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    if axis == 0 or len(x) != groups:
        raise ValueError(f"axis 0 must hold the {groups} groups, and cannot be gathered along")
    return jax.vmap(lambda table, own: _take(table, own, axis - 1, zero_outside))(x, indices)


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """A copy of `t` with `values` put in it, as by `torch.scatter`."""
    with op_settings(available_memory_proportion=available_memory_proportion):
        return compute("Scatter", _put, t, indices, values, axis=axis)


def _put(x: Array, indices: Array, values: Array, axis: int) -> Array:
    return scatter_reduce(
        values, indices, axis=axis, reduction="none", initial=x, broadcast_index=False
    )


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """`values` is `[off, on]`. `num_classes` is a scalar whose data is known now."""
    check_operands("OneHot", [t, num_classes, values])
    if not isinstance(num_classes, Constant | Variable) or num_classes._data.size != 1:
        raise popart_exception(f"num_classes fixes a shape, so {num_classes} must be one constant.")
    arguments = {"classes": int(num_classes._data.item()), "axis": axis}
    return compute("OneHot", _one_hot, t, values, result_dtypes=[values.dtype], **arguments)


def _one_hot(indices: Array, values: Array, classes: int, axis: int) -> Array:
    off, on = values.reshape(2)
    hot = jax.nn.one_hot(indices.astype(np.int32), classes, dtype=bool, axis=axis)
    return jnp.where(hot, on, off)
