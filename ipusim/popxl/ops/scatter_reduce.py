"""Scatter-reduce, with PopART's conventions: a slot that nothing touches is 0."""

from typing import Any, Literal, get_args

from jax import Array

from ipusim._graphcore.errors import BadValue
from ipusim._operators.graphcore.indexing import graphcore_scatter_reduce
from ipusim.popxl._checks import one_of
from ipusim.popxl._kernels import compute
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.context import op_settings

__all__ = ["ScatterReduction", "grouped_scatter_reduce", "scatter_reduce"]

ScatterReduction = Literal["sum", "min", "max", "none"]


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReduction,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Fold each element of `data` into the slot along `axis` that its index names."""
    rest = (enable_index_broadcast, available_memory_proportion)
    return grouped_scatter_reduce(
        data, indices, reduction, initial_values, axis, axis_size, 1, *rest
    )


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReduction,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """With several groups, axis 0 of every operand is a batch of independent scatters."""
    if initial_values is None and axis_size is None:
        raise BadValue("scatter_reduce needs initial_values or axis_size, for its result's shape.")
    with op_settings(available_memory_proportion=available_memory_proportion):
        return compute(
            "ScatterReduce",
            _reduced,
            *(x for x in (data, indices, initial_values) if x is not None),
            reduction=one_of("reduction", reduction, get_args(ScatterReduction)),
            size=axis_size if initial_values is None else None,
            axis=axis,
            group_size=group_size,
            broadcast_index=enable_index_broadcast,
        )


def _reduced(data: Array, indices: Array, initial: Array | None = None, **arguments: Any) -> Array:
    return graphcore_scatter_reduce(data, indices, initial, **arguments)
