"""How each kind of op is planned, one module a family. Importing a module registers its rules."""

from ipusim.lowering.tiles.rules import (
    contractions,
    elementwise,
    exchanges,
    lookups,
    movement,
    opaque,
    pooling,
    reductions,
    tile_programs,
)
from ipusim.lowering.tiles.rules.registry import PLANNERS, planner

__all__ = [
    "PLANNERS",
    "contractions",
    "elementwise",
    "exchanges",
    "lookups",
    "movement",
    "opaque",
    "planner",
    "pooling",
    "reductions",
    "tile_programs",
]
