"""Placing arrays, where TessellateIPU's conventions differ from those of `ipusim.tiles`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import ipusim.tiles
from ipusim.lowering.xla import compat
from ipusim.tiles import TileShardedArray, tile_put_replicated, tile_put_sharded
from ipusim.tiles._array import check_sharded, checked_tiles, whole_numbers

__all__ = [
    "TileShardedArray",
    "check_tile_array_multi_slice",
    "tile_barrier",
    "tile_constant_replicated",
    "tile_constant_sharded",
    "tile_data_barrier",
    "tile_gather",
    "tile_put_replicated",
    "tile_put_sharded",
]


def tile_data_barrier(*args: TileShardedArray) -> Any:
    """The arguments, once all are computed. A single one has nothing to wait for."""
    check_sharded("tile_data_barrier", args)
    return args[0] if len(args) == 1 else ipusim.tiles.tile_data_barrier(*args)


tile_barrier = tile_data_barrier


def tile_gather(
    arr: Any, indices: Iterable[int], tiles: Iterable[int], copy: bool = False
) -> TileShardedArray:
    """`arr[indices[i]]` on `tiles[i]`. If no entry moves, only `copy` makes it copy them."""
    indices, tiles = whole_numbers("indices", indices), checked_tiles(tiles)
    stays = isinstance(arr, TileShardedArray) and arr.tiles == tiles
    if stays and not copy and indices == tuple(range(len(tiles))):
        return arr
    return ipusim.tiles.tile_gather(arr, indices, tiles)


def tile_constant_sharded(data: Any, tiles: Iterable[int]) -> TileShardedArray:
    """`data[i]`, stored on `tiles[i]`. Outside a trace it stays a NumPy array."""
    return _on_host(ipusim.tiles.tile_constant_sharded(data, tiles))


def tile_constant_replicated(data: Any, tiles: Iterable[int]) -> TileShardedArray:
    """All of `data`, stored on each tile. Outside a trace it stays a NumPy array."""
    return _on_host(ipusim.tiles.tile_constant_replicated(data, tiles))


def check_tile_array_multi_slice(slices: Sequence[int | slice], shape: Sequence[int]) -> bool:
    """True if the index leaves each tile one unbroken stretch of memory, and else a ValueError."""
    if len(slices) > len(shape):
        raise ValueError(f"{len(slices)} indices are too many for shape {tuple(shape)}.")
    positions = np.arange(np.prod(shape[1:], dtype=int)).reshape(shape[1:])
    if (np.diff(positions[tuple(slices[1:])].ravel()) != 1).any():
        raise ValueError(f"Index {slices} leaves gaps in entries of shape {tuple(shape[1:])}.")
    return True


def _on_host(x: TileShardedArray) -> TileShardedArray:
    return x if compat.is_tracer(x.array) else TileShardedArray(np.asarray(x.array), x.tiles)
