"""Matmul and convolution ops."""

from ipusim.ir.graph import Op
from ipusim.lowering.tiles.convolution import Convolution, plan_convolution
from ipusim.lowering.tiles.matmul import plan_dot
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.rules.movement import plan_fill
from ipusim.lowering.tiles.rules.registry import Layouts, planner
from ipusim.lowering.tiles.targets import Target


@planner("matmul")
def _matmul(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    lhs, rhs = op.inputs[:2]
    if not lhs.size or not rhs.size:
        return plan_fill(op.output, target)
    return plan_dot(
        (lhs.shape, rhs.shape),
        (op.attrs["contract"], op.attrs.get("batch", ((), ()))),
        max(lhs.dtype, rhs.dtype, key=lambda dtype: dtype.itemsize),
        op.output.dtype,
        (layouts[0], layouts[1]),
        target,
        choices,
    )


@planner("conv")
def _conv(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    lhs, rhs = op.inputs[:2]
    if not lhs.size or not rhs.size:
        return plan_fill(op.output, target)
    attrs = op.attrs
    convolution = Convolution(
        input_shape=lhs.shape,
        kernel_shape=rhs.shape,
        output_shape=op.output.shape,
        input_axes=attrs["lhs_spec"],
        kernel_axes=attrs["rhs_spec"],
        output_axes=attrs["out_spec"],
        strides=attrs["strides"],
        input_dilation=attrs["lhs_dilation"],
        kernel_dilation=attrs["rhs_dilation"],
        groups=attrs.get("feature_groups", 1) * attrs.get("batch_groups", 1),
    )
    operands = (layouts[0], layouts[1])
    return plan_convolution(convolution, lhs.dtype, op.output.dtype, operands, target, choices)
