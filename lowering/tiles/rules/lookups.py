"""Gather and scatter ops, seen as lookups in a table of rows."""

import math

from ipusim.ir.axes import other_axes
from ipusim.ir.ops.lookups import Gather, Scatter, ScatterReduce, scatter_form
from ipusim.lowering.tiles.mapping import Layout, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.rules.elementwise import plan_elementwise
from ipusim.lowering.tiles.rules.registry import Layouts, planner
from ipusim.lowering.tiles.slicing import Lookup, SlicePlan, lookup_cost, plan_lookup
from ipusim.lowering.tiles.targets import Target


@planner("gather")
def _gather(op: Gather, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    plan, table = _plan(op, target, choices)
    # A table that lies elsewhere is fetched by the exchange that hands out copies of it.
    fetched = layouts[0] is not None and plan.lookup_split > 1
    return lookup_cost(plan, target).replace(input_layouts=(None if fetched else table,))


@planner("scatter")
def _scatter(op: Scatter, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    # A table that starts as a broadcast is filled in place, which the plan's cost covers.
    filled = layouts[0] is not None and layouts[0].view_of == 1 and op.op != "set"
    is_embedding_update = op.op == "add" and not (filled or op.inputs[0].is_constant)
    plan, layout = _plan(op, target, choices, is_embedding_update)
    return lookup_cost(plan, target).replace(
        input_layouts=(None if filled else layout,),
        output_layouts=(layout,),
        flops=0 if op.op == "set" else op.inputs[2].size,
    )


@planner("scatter_reduce")
def _scatter_reduce(
    op: ScatterReduce, layouts: Layouts, target: Target, choices: Choices
) -> OpPlan:
    source, index, *initial = op.inputs
    form = scatter_form(source.shape, index.shape, op.axis)
    reduction, itemsize = op.reduction, stored_itemsize(source.dtype)
    combine = op.combination
    proportion = choices.available_memory_proportion

    def scatter(features: int) -> SlicePlan:
        sizes = (form.groups, op.size, features, form.lookups)
        return plan_lookup(Lookup(*sizes, itemsize, combine), target, proportion)

    plan = scatter(form.features)
    layout = plan.table_layout(target).stored_in_order(op.output.shape, form.order)
    cost = lookup_cost(plan, target)
    if reduction == "mean":
        counts = lookup_cost(scatter(1), target)
        cost = cost.then(counts).then(plan_elementwise("div", source.dtype, layout, target))
    elif reduction in ("max", "min") and not initial:
        # Slots that no index names still hold the identity, and are set to zero.
        cost = cost.then(plan_elementwise("select", source.dtype, layout, target))
    return cost.replace(
        input_layouts=(None, None, layout) if initial else (),
        output_layouts=(layout,),
        flops=0 if combine == "set" else source.size,
    )


def _plan(
    op: Gather | Scatter, target: Target, choices: Choices, is_embedding_update: bool = False
) -> tuple[SlicePlan, Layout]:
    """The plan for moving the op's windows, and the layout wanted for the table."""
    if isinstance(op, Gather):
        moved, combine = op.output.size, None
    else:
        moved, combine = op.inputs[2].size, op.op
    table, window, group_axes = op.inputs[0], op.slice_sizes, op.operand_batching_dims
    others = other_axes(table.rank, group_axes)
    # A window of several rows counts as several lookups. One that spans an axis has no choice of
    # start there, whatever its index says.
    row_axes = [axis for axis in others if window[axis] < table.shape[axis]]
    feature_axes = [axis for axis in others if axis not in row_axes]
    groups, rows, features = (
        math.prod(table.shape[axis] for axis in axes)
        for axes in (group_axes, row_axes, feature_axes)
    )
    lookups, itemsize = moved // (groups * features), stored_itemsize(table.dtype)
    problem = Lookup(
        groups,
        rows,
        features,
        lookups,
        itemsize,
        combine,
        op.indices_are_sorted,
        is_embedding_update,
    )
    plan = plan_lookup(problem, target, choices.available_memory_proportion)
    order = (*group_axes, *row_axes, *feature_axes)
    return plan, plan.table_layout(target).stored_in_order(table.shape, order)
