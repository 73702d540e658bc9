"""Convolutions, which include the two gradients of a convolution."""

import math
from dataclasses import dataclass

from numpy.typing import DTypeLike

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
from ipusim.lowering.tiles.splits import spread
from ipusim.lowering.tiles.targets import Target

_FEWEST_TILES = 0.6


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """The sizes of a `conv_general_dilated`.

    Each `*_axes` lists a tensor's axes as JAX does: (batch, feature, *spatial) for the input and
    the output, and (output feature, input feature, *spatial) for the kernel.
    """

    input_shape: Shape
    kernel_shape: Shape
    output_shape: Shape
    input_axes: Shape
    kernel_axes: Shape
    output_axes: Shape
    strides: Shape
    input_dilation: Shape
    kernel_dilation: Shape
    # Feature groups or batch groups: either way, the kernel's output features are shared out.
    groups: int = 1

    def contraction(self, precision: Precision) -> Contraction:
        inputs = [self.input_shape[axis] for axis in self.input_axes]
        features, depth, *taps = (self.kernel_shape[axis] for axis in self.kernel_axes)
        batch, _, *outputs = (self.output_shape[axis] for axis in self.output_axes)
        geometry = (self.strides, self.input_dilation, self.kernel_dilation)
        windows = tuple(map(Window, inputs[2:], taps, outputs, *geometry))
        return Contraction(self.groups, batch, depth, features // self.groups, precision, windows)


def plan_convolution(
    convolution: Convolution,
    dtype: DTypeLike,
    result_dtype: DTypeLike,
    layouts: tuple[Layout | None, Layout | None],
    target: Target,
    choices: Choices,
) -> OpPlan:
    """The cost of a convolution. Its `detail` is the plan, which layouts do not change."""
    problem = convolution.contraction(Precision.of(dtype, result_dtype, target, choices))
    plan = plan_contraction(problem, target, choices.available_memory_proportion)
    itemsize = stored_itemsize(dtype)

    def features_last(
        shape: Shape, axes: Shape, splits: Shape, grain: int, itemsize: int
    ) -> Layout:
        """Stored with the features innermost, on as many tiles as the plan uses."""
        outer, features, *spatial = axes
        size, grain = math.prod(shape), max(grain, vector_width(itemsize))
        matrix = (size // shape[features], shape[features])
        copies = plan.tiles_used // math.prod(splits)
        storage = spread(matrix, splits, (1, grain), copies, itemsize, target)
        if storage.tiles_used < _FEWEST_TILES * plan.tiles_used:
            # The plan splits unrolled windows, which have no counterpart in this tensor.
            storage = linear_layout(shape, f"V{itemsize}", target, grain=grain)
        return storage.stored_in_order(shape, (outer, *spatial, features))

    def operand(shape: Shape, axes: Shape, splits: Shape, actual: Layout | None) -> Operand:
        wanted = features_last(shape, axes, splits, plan.depth_grain, itemsize)
        strides = (math.prod(shape[axes[1] + 1 :]),) if shape[axes[1]] > 1 else ()
        return Operand(wanted, actual, strides)

    lhs_splits = (plan.position_split, plan.group_split * plan.depth_split)
    rhs_splits = (plan.group_split * plan.column_split, plan.depth_split)
    output = features_last(
        convolution.output_shape,
        convolution.output_axes,
        (plan.position_split, plan.group_split * plan.column_split),
        plan.column_grain,
        stored_itemsize(result_dtype),
    )
    lhs = operand(convolution.input_shape, convolution.input_axes, lhs_splits, layouts[0])
    rhs = operand(convolution.kernel_shape, convolution.kernel_axes, rhs_splits, layouts[1])
    return contraction_cost(plan, lhs, rhs, output, target)
