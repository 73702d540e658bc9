"""The op kinds, a file a family. Semantics follow `jax.lax`. Importing a module defines its ops."""

from ipusim.ir.ops import (  # noqa: F401
    aliases,
    composites,
    compute,
    control,
    elementwise,
    exchange,
    lookups,
    markers,
    movement,
    numerics,
    opaque,
    shardings,
    tile_programs,
)
