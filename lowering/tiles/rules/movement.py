"""Views, which cost nothing until they are read, and ops that copy."""

import dataclasses

from ipusim.ir.graph import Op, Tensor
from ipusim.ir.ops.movement import Iota, Transpose
from ipusim.lowering.tiles.mapping import Layout, ceil_div, layout_like, linear_layout
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.phases import compute_phase, copy_phase, exchange_phase, loop_cycles
from ipusim.lowering.tiles.rules.registry import Layouts, or_linear, planner
from ipusim.lowering.tiles.targets import Target

_TYPICAL_MESSAGE_BYTES = 128


def plan_fill(tensor: Tensor, target: Target) -> OpPlan:
    layout = linear_layout(tensor.shape, tensor.dtype, target)
    return copy_phase(layout.max_elements, layout.itemsize, layout.tiles_used, target)


def plan_move(layout: Layout, target: Target) -> OpPlan:
    """Exchange a tensor's worth of elements into this layout."""
    messages = ceil_div(layout.max_bytes, _TYPICAL_MESSAGE_BYTES)
    return exchange_phase(layout.max_bytes, layout.tiles_used, target, messages=messages)


def _view(layout: Layout) -> OpPlan:
    return OpPlan(output_layouts=(layout,), is_view=True)


@planner("identity", "stop_gradient", "reshape", "reverse", "sharding")
def _same_elements(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    # Reversed blocks change places, but keep their sizes and their order in memory.
    return _view(or_linear(layouts[0], op.inputs[0], target))


@planner("transpose")
def _transpose(op: Transpose, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    layout = or_linear(layouts[0], op.inputs[0], target)
    return _view(layout.transposed(op.inputs[0].shape, op.permutation))


@planner("broadcast", "slice")
def _some_elements(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    source, output = op.inputs[0], op.output
    layout = or_linear(layouts[0], source, target)
    if source.size == output.size:
        return _view(layout)
    if op.kind == "slice":
        copy = layout_like(output.shape, output.dtype, layout, source.shape, target)
    else:
        copy = linear_layout(output.shape, output.dtype, target)
    return _view(dataclasses.replace(copy, view_of=min(layout.view_of or source.size, output.size)))


@planner("concat", "pad")
def _assemble(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    first, output = op.inputs[0], op.output
    source = or_linear(layouts[0], first, target)
    layout = layout_like(output.shape, output.dtype, source, first.shape, target)
    plan = plan_move(layout, target)
    if op.kind == "pad":
        plan = plan_fill(output, target).then(plan)
    return plan.replace(output_layouts=(layout,))


@planner("dynamic_slice")
def _dynamic_slice(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    return plan_window_copy(op.output, target)


@planner("dynamic_update")
def _dynamic_update(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    whole = or_linear(layouts[0], op.inputs[0], target).stored()
    return plan_window_copy(op.inputs[1], target).replace(
        input_layouts=(whole,), output_layouts=(whole,)
    )


def plan_window_copy(window: Tensor, target: Target) -> OpPlan:
    """Every tile is taken to hold its share of each window, as PopLibs arranges where it can."""
    layout = linear_layout(window.shape, window.dtype, target)
    return plan_move(layout, target).then(plan_fill(window, target))


@planner("iota")
def _iota(op: Iota, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    length = op.output.shape[op.axis]
    counted = linear_layout((length,), op.output.dtype, target)
    cycles = loop_cycles(counted.max_elements, 2, 1, target)
    plan = compute_phase("iota", cycles, counted.tiles_used, target)
    return plan.then(plan_fill(op.output, target)) if length < op.output.size else plan
