"""Reduce ops."""

from ipusim.ir.ops.compute import Reduction
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.reduction import plan_reduction
from ipusim.lowering.tiles.rules.registry import Layouts, planner
from ipusim.lowering.tiles.targets import Target


@planner("reduce")
def _reduce(op: Reduction, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    x, layout = op.inputs[0], layouts[0] and layouts[0].stored()
    return plan_reduction(x.shape, x.dtype, op.axes, op=op.op, target=target, layout=layout).cost
