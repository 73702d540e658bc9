"""The reduction planner, from a whole tensor down to each worker's vertex.

Across tiles: `holdings` (what each tile starts with), `stages` and `planner`. On one tile:
`regions` (the unit of work), `tile`, `workers`, `specialisations` and `vertex_cycles`.
`routing` spells a plan out element by element, so that it can run.
"""

from ipusim.lowering.tiles.reduction.planner import ReductionPlan, Vertex, plan_reduction
from ipusim.lowering.tiles.reduction.specialisations import Specialisation

__all__ = ["ReductionPlan", "Specialisation", "Vertex", "plan_reduction"]
