"""Making arrays on the tiles that will hold them."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ipusim.tessellate_ipu._primitives import Kernel
from ipusim.tessellate_ipu.core import TileShardedArray, tile_constant_sharded, tile_map


def fill(shape: Sequence[int], fill_value: Any, dtype: DTypeLike) -> jax.Array:
    return jnp.full(shape, fill_value, np.dtype(dtype))


fill_p = Kernel("fill", fill)


def tile_fill(
    shape: Sequence[int], fill_value: Any, dtype: DTypeLike, tiles: Iterable[int]
) -> TileShardedArray:
    """An entry of `shape` on each tile, with `fill_value` throughout."""
    return tile_map(fill_p, shape=shape, fill_value=fill_value, dtype=dtype, tiles=tiles)


def tile_sharded_identity(dtype: DTypeLike, tiles: Sequence[int]) -> TileShardedArray:
    """The identity matrix with a row on each tile. Only the row's number is stored."""
    numbers = tile_constant_sharded(np.arange(len(tiles), dtype=np.int32), tiles)
    return tile_map(jax.nn.one_hot, numbers, num_classes=len(tiles), dtype=dtype)
