"""Programming tiles by hand, under TessellateIPU's names, and the reduction planner."""

from ipusim.lowering.tiles.reduction import ReductionPlan, Specialisation, Vertex, plan_reduction
from ipusim.tiles._array import TileShardedArray
from ipusim.tiles._map import CustomVertex, custom_vertex, tile_map
from ipusim.tiles._placement import (
    ipu_cycle_count,
    tile_constant_replicated,
    tile_constant_sharded,
    tile_data_barrier,
    tile_gather,
    tile_put_replicated,
    tile_put_sharded,
)

__all__ = [
    "CustomVertex",
    "ReductionPlan",
    "Specialisation",
    "TileShardedArray",
    "Vertex",
    "custom_vertex",
    "ipu_cycle_count",
    "plan_reduction",
    "tile_constant_replicated",
    "tile_constant_sharded",
    "tile_data_barrier",
    "tile_gather",
    "tile_map",
    "tile_put_replicated",
    "tile_put_sharded",
]
