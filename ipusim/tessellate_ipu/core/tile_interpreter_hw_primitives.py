"""Reading the cycle counter."""

import ipusim.tiles
from ipusim.lowering.tiles.rules.tile_programs import CLOCK_CYCLES
from ipusim.tessellate_ipu.core.tile_interpreter import warn_of_sync
from ipusim.tiles import TileShardedArray


def ipu_cycle_count(*args: TileShardedArray, sync: bool = False) -> tuple[TileShardedArray, ...]:
    """The arguments, and then the modelled count, as `ipusim.tiles.ipu_cycle_count` gives it."""
    if sync:
        warn_of_sync()
    return ipusim.tiles.ipu_cycle_count(*args)


ipu_hw_cycle_count = ipu_cycle_count


def ipu_cycle_count_overhead() -> int:
    """The cycles that one reading takes."""
    return CLOCK_CYCLES
