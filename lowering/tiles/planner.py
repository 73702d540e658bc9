"""`plan_op`: the cost of any op that has no subgraph. The rules for each kind are in `rules/`."""

import dataclasses
from collections.abc import Hashable, Sequence

from ipusim.ir.graph import Op, Tensor, Trait
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.tile_programs import TileMap
from ipusim.lowering.tiles.coverage import Planned
from ipusim.lowering.tiles.mapping import Layout, linear_layout
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.rules.composites import collectives_in
from ipusim.lowering.tiles.rules.elementwise import constant_exponent, divides_by_shifting
from ipusim.lowering.tiles.rules.movement import plan_fill
from ipusim.lowering.tiles.rules.opaque import plan_unknown
from ipusim.lowering.tiles.rules.registry import PLANNERS, Layouts, planner
from ipusim.lowering.tiles.rules.tile_programs import plan_map
from ipusim.lowering.tiles.targets import Target

_MOST_PLANS = 8192
# Attributes that say what to compute with, and have no bearing on cost.
_NOT_IN_SIGNATURE = ("function", "buffer", "body")
_plans: dict[Hashable, OpPlan] = {}


def plan_op(
    op: Op, input_layouts: Sequence[Layout | None], target: Target, choices: Choices
) -> OpPlan:
    """Plan an op whose inputs lie in these layouts. Equal requests get the same plan object.

    An input that has no layout yet is passed as None, and the plan's `input_layouts` gives it one.
    """
    choices = _with_own_settings(op, choices)
    signature = (
        op.kind,
        tuple(item for item in op.attrs.items() if item[0] not in _NOT_IN_SIGNATURE),
        _particulars(op),
        tuple((tensor.shape, tensor.dtype, tensor.is_constant) for tensor in op.inputs),
        tuple((tensor.shape, tensor.dtype) for tensor in op.outputs),
        tuple(input_layouts),
        target,
        choices,
    )
    plan = _plans.get(signature)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[signature] = _plan(op, tuple(input_layouts), target, choices)
    return plan


def _particulars(op: Op) -> Hashable:
    """What a rule reads of an op beyond its attributes and its operands' types."""
    if isinstance(op, Composite):
        return op.rows, len(set(op.inputs)), collectives_in(op)
    return constant_exponent(op), divides_by_shifting(op), bool(op.in_place)


def _with_own_settings(op: Op, choices: Choices) -> Choices:
    partials, proportion = op.settings.partials, op.settings.available_memory_proportion
    if partials is not None:
        choices = dataclasses.replace(choices, partials=partials)
    if proportion is not None:
        choices = dataclasses.replace(choices, available_memory_proportion=proportion)
    return choices


def _plan(op: Op, layouts: tuple[Layout | None, ...], target: Target, choices: Choices) -> OpPlan:
    defaults = [
        None if layout else linear_layout(tensor.shape, tensor.dtype, target)
        for tensor, layout in zip(op.inputs, layouts, strict=True)
    ]
    if choices.input_layout == "linear":
        layouts = tuple(
            layout or default for layout, default in zip(layouts, defaults, strict=True)
        )
    outputs = tuple(linear_layout(tensor.shape, tensor.dtype, target) for tensor in op.outputs)
    if op.outputs and not any(tensor.size for tensor in op.outputs):
        plan = OpPlan()
    elif isinstance(op, Planned) and not all(tensor.size for tensor in _data(op)):
        plan = plan_fill(op.output, target)
    else:
        plan = PLANNERS.get(op.kind, plan_unknown)(op, layouts, target, choices)
    wishes = [*plan.input_layouts, *[None] * (len(defaults) - len(plan.input_layouts))]
    return plan.replace(
        input_layouts=tuple(
            wish or default for wish, default in zip(wishes, defaults, strict=True)
        ),
        output_layouts=plan.output_layouts or outputs,
        # Poplar's frameworks keep a cache of the functions that they build for such ops.
        shares_code=not op.traits.isdisjoint([Trait.PRODUCT, Trait.COLLECTIVE]),
    )


def _data(op: Op) -> list[Tensor]:
    """The operands other than indices."""
    return [op.inputs[0], *op.inputs[2:]] if op.has(Trait.LOOKUP) else op.inputs


@planner("tile_map")
def _tile_map(op: TileMap, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    """Its work is a graph, whose ops are planned in turn."""
    tile = dataclasses.replace(target, tiles=1)
    return plan_map(
        op, target, lambda each: plan_op(each, [None] * len(each.inputs), tile, choices)
    )
