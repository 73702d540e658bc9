"""TessellateIPU's API over `ipusim.tiles`. `ipusim.compat.install()` gives it its usual name."""

from ipusim.tessellate_ipu import core, lax, linalg, utils
from ipusim.tessellate_ipu.core import (
    TileShardedArray,
    create_ipu_tile_primitive,
    declare_ipu_tile_primitive,
    ipu_cycle_count,
    tile_constant_replicated,
    tile_constant_sharded,
    tile_data_barrier,
    tile_gather,
    tile_map,
    tile_put_replicated,
    tile_put_sharded,
)
from ipusim.tessellate_ipu.utils import IpuDevice, IpuTargetType, is_ipu_model

__all__ = [
    "IpuDevice",
    "IpuTargetType",
    "TileShardedArray",
    "core",
    "create_ipu_tile_primitive",
    "declare_ipu_tile_primitive",
    "ipu_cycle_count",
    "is_ipu_model",
    "lax",
    "linalg",
    "tile_constant_replicated",
    "tile_constant_sharded",
    "tile_data_barrier",
    "tile_gather",
    "tile_map",
    "tile_put_replicated",
    "tile_put_sharded",
    "utils",
]

__version__ = "0.1"  # of the API that this follows
