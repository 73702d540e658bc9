"""How each kind of op is planned, one module a family. Importing a module registers its rules."""

from ipusim.lowering.tiles.rules import (  # noqa: F401
    composites,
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
