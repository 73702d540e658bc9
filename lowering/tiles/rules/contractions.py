"""Matmul and convolution ops."""

from ipusim.ir.ops.compute import Conv, Matmul
from ipusim.lowering.tiles.convolution import Convolution, plan_convolution
from ipusim.lowering.tiles.matmul import plan_dot
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.rules.movement import plan_fill
from ipusim.lowering.tiles.rules.registry import Layouts, planner
from ipusim.lowering.tiles.targets import Target


@planner("matmul")
def _matmul(op: Matmul, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    lhs, rhs = op.inputs[:2]
    if not lhs.size or not rhs.size:
        return plan_fill(op.output, target)
    return plan_dot(
        (lhs.shape, rhs.shape),
        (op.contract, op.batch),
        max(lhs.dtype, rhs.dtype, key=lambda dtype: dtype.itemsize),
        op.output.dtype,
        (layouts[0], layouts[1]),
        target,
        choices,
    )


@planner("conv")
def _conv(op: Conv, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    lhs, rhs = op.inputs[:2]
    if not lhs.size or not rhs.size:
        return plan_fill(op.output, target)

    convolution = Convolution(
        input_shape=lhs.shape,
        kernel_shape=rhs.shape,
        output_shape=op.output.shape,
        input_axes=op.lhs_spec,
        kernel_axes=op.rhs_spec,
        output_axes=op.out_spec,
        strides=op.strides,
        input_dilation=op.lhs_dilation,
        kernel_dilation=op.rhs_dilation,
        groups=op.feature_groups * op.batch_groups,
    )
    operands = (layouts[0], layouts[1])
    return plan_convolution(convolution, lhs.dtype, op.output.dtype, operands, target, choices)
