"""The table of planners by op kind."""

from collections.abc import Callable
from typing import Any

from ipusim.ir.graph import Tensor
from ipusim.lowering.tiles.mapping import Layout, linear_layout
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.targets import Target

# One entry an input; None for an input that has not been laid out yet.
Layouts = tuple[Layout | None, ...]
Planner = Callable[[Any, Layouts, Target, Choices], OpPlan]  # given an op of its kinds

PLANNERS: dict[str, Planner] = {}


def planner(*kinds: str) -> Callable[[Planner], Planner]:
    """Register the planner of these op kinds. Layouts that its plan leaves out become linear."""

    def register(function: Planner) -> Planner:
        PLANNERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def or_linear(layout: Layout | None, tensor: Tensor, target: Target) -> Layout:
    return layout or linear_layout(tensor.shape, tensor.dtype, target)
