"""Ops whose indices are tensors."""

from collections.abc import Sequence

import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.strictness import object_to
from ipusim._operators.graphcore import indexing
from ipusim._operators.scatter_reduce import scatter_reduce
from ipusim._operators.standard.indexing import from_start, one_hot
from ipusim.popxl._checks import check_operands
from ipusim.popxl._kernels import compute, overwrite
from ipusim.popxl._tensor import Constant, Tensor
from ipusim.popxl._variables import Variable
from ipusim.popxl.context import op_settings


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    """`index` holds a start for each of `axes`. Gradients are right whatever `no_overlap` is."""
    return compute("DynamicSlice", indexing.dynamic_slice, t, index, axes=axes, sizes=sizes)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    window = {"axes": axes, "sizes": sizes}
    return compute("DynamicUpdate", indexing.dynamic_update, t, index, t_update, **window)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    window = {"axes": axes, "sizes": sizes}
    if isinstance(index, Tensor) and index.nelms > len(axes):  # Graphcore's Llama, with a cache
        object_to(
            f"{index} has more entries than the {len(axes)} axes, so the first ones are used."
        )
        index = index.flatten()[: len(axes)]
    return overwrite("DynamicUpdateInplace", indexing.dynamic_update, t, index, t_update, **window)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """`np.take`. With `zero_OOR`, an index that is negative or too large gives zeros."""
    return groupedgather(t, indices, axis, 1, available_memory_proportion, zero_OOR)


tied_gather = gather  # of a table that a matmul reads too


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """With several groups, axis 0 of both operands is a batch of independent gathers."""
    type = "Gather" if group_size == 1 else "GroupedGather"
    with op_settings(available_memory_proportion=available_memory_proportion):
        return compute(type, _take, t, indices, axis=axis, groups=group_size, zero_outside=zero_OOR)


def _take(x: Array, indices: Array, axis: int, groups: int, zero_outside: bool) -> Array:
    if indices.dtype.kind == "i" and not zero_outside:
        indices = from_start(indices.astype(np.int32), x.shape[normalize_axis_index(axis, x.ndim)])
    return indexing.take(x, indices, axis, groups, zero_outside)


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
    return compute("OneHot", one_hot, t, values, result_dtypes=[values.dtype], **arguments)
