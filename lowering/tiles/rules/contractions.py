"""Matmul and convolution ops. The `detail` of each cost is a plan that layouts do not change."""

import math
from collections.abc import Sequence

from ipusim.ir.graph import Tensor
from ipusim.ir.ops.compute import Conv, Matmul
from ipusim.lowering.tiles.contraction.cost import Operand, contraction_cost
from ipusim.lowering.tiles.contraction.problem import Contraction, Precision, Window
from ipusim.lowering.tiles.contraction.search import plan_contraction
from ipusim.lowering.tiles.mapping import (
    Layout,
    Shape,
    linear_layout,
    stored_itemsize,
    vector_width,
)
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.rules.elementwise import plan_elementwise
from ipusim.lowering.tiles.rules.registry import Layouts, planner
from ipusim.lowering.tiles.splits import spread
from ipusim.lowering.tiles.targets import Target

_FEWEST_TILES = 0.6


@planner("matmul")
def plan_matmul(op: Matmul, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    dtype = max((x.dtype for x in op.inputs), key=lambda dtype: dtype.itemsize)

    def size(side: int, axes: Sequence[int]) -> int:
        return math.prod(op.inputs[side].shape[axis] for axis in axes)

    groups, depth = size(0, op.batch[0]), size(0, op.contract[0])
    free = [size(side, op.free_axes(side)) for side in (0, 1)]
    if depth == 1 and min(free) == 1 and groups > 1 and not choices.as_written:  # nothing is summed
        home = linear_layout(op.output.shape, op.output.dtype, target)
        return plan_elementwise("mul", dtype, home, target).replace(flops=op.output.size)
    precision = Precision.of(dtype, op.output.dtype, target, choices)
    problem = Contraction(groups, free[0], depth, free[1], precision)
    plan = plan_contraction(problem, target, choices.available_memory_proportion)
    splits = (plan.row_split, plan.column_split)

    def operand(side: int) -> Operand:
        shape, summed = op.inputs[side].shape, op.contract[side]
        storage = spread(
            (groups, free[side], depth),
            (plan.group_split, splits[side], plan.depth_split),
            (1, 1, plan.depth_grain),
            splits[1 - side],
            stored_itemsize(dtype),
            target,
        )
        wanted = storage.stored_in_order(shape, (*op.batch[side], *op.free_axes(side), *summed))
        return Operand(wanted, layouts[side], _strides(shape, summed))

    output = spread(
        (groups, *free),
        (plan.group_split, *splits),
        (1, 1, plan.column_grain),
        plan.depth_split,
        precision.result,
        target,
    )
    return contraction_cost(plan, operand(0), operand(1), output, target)


@planner("conv")
def _conv(op: Conv, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    """The two gradients of a convolution are convolutions too."""
    dtype = op.inputs[0].dtype
    precision = Precision.of(dtype, op.output.dtype, target, choices)
    plan = plan_contraction(_problem(op, precision), target, choices.available_memory_proportion)

    def features_last(x: Tensor, axes: Shape, splits: Shape, grain: int, itemsize: int) -> Layout:
        """Stored with the features innermost, on as many tiles as the plan uses."""
        outer, features, *spatial = axes
        grain = max(grain, vector_width(itemsize))
        matrix = (x.size // x.shape[features], x.shape[features])
        copies = plan.tiles_used // math.prod(splits)
        storage = spread(matrix, splits, (1, grain), copies, itemsize, target)
        if storage.tiles_used < _FEWEST_TILES * plan.tiles_used:
            # The plan splits unrolled windows, which have no counterpart in this tensor.
            storage = linear_layout(x.shape, f"V{itemsize}", target, grain=grain)
        return storage.stored_in_order(x.shape, (outer, *spatial, features))

    def operand(side: int, axes: Shape, splits: Shape) -> Operand:
        x = op.inputs[side]
        wanted = features_last(x, axes, splits, plan.depth_grain, stored_itemsize(dtype))
        return Operand(wanted, layouts[side], _strides(x.shape, [axes[1]]))

    lhs = operand(0, op.lhs_spec, (plan.position_split, plan.group_split * plan.depth_split))
    rhs = operand(1, op.rhs_spec, (plan.group_split * plan.column_split, plan.depth_split))
    splits = (plan.position_split, plan.group_split * plan.column_split)
    output = features_last(op.output, op.out_spec, splits, plan.column_grain, precision.result)
    return contraction_cost(plan, lhs, rhs, output, target)


def _problem(op: Conv, precision: Precision) -> Contraction:
    _, _, *inputs = (op.inputs[0].shape[axis] for axis in op.lhs_spec)
    features, depth, *taps = (op.inputs[1].shape[axis] for axis in op.rhs_spec)
    batch, _, *outputs = (op.output.shape[axis] for axis in op.out_spec)
    geometry = (op.strides, op.lhs_dilation, op.rhs_dilation)
    windows = tuple(map(Window, inputs, taps, outputs, *geometry))
    # Feature groups or batch groups: either way, the kernel's output features are shared out.
    groups = op.feature_groups * op.batch_groups
    return Contraction(groups, batch, depth, features // groups, precision, windows)


def _strides(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in axes if shape[axis] > 1)
