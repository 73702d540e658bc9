"""What the decompositions share: the check of their input, and Householder reflections."""

from typing import Any

import jax
import jax.numpy as jnp

from ipusim.ir.errors import Error
from ipusim.tessellate_ipu import _chip
from ipusim.tessellate_ipu.core import TileShardedArray, tile_put_replicated, tile_put_sharded
from ipusim.tessellate_ipu.lax import tile_sharded_identity

Placed = tuple[TileShardedArray, TileShardedArray, TileShardedArray]

# The instructions of the functions below, as `vertex` counts them.
REFLECTOR_PASSES, REFLECTOR_SCALARS = 5, 40
REFLECT_PASSES, REFLECT_SCALARS = 3, 10


def square_matrix(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if x.ndim != 2 or not 0 < x.shape[0] == x.shape[1] or not jnp.issubdtype(x.dtype, jnp.floating):
        raise Error(f"This decomposes one square matrix of floats, not {x.dtype}{list(x.shape)}.")
    return x


def place(x: jax.Array, signs: Any) -> Placed:
    """The identity and `x` with a row a tile, side by side, and `signs` on the tiles of `x`."""
    size, signs = len(x), jnp.asarray(signs, x.dtype)
    if signs.shape != (size,):
        raise Error(f"A matrix of {size} rows needs {size} signs, not shape {signs.shape}.")
    tiles = _chip.spread(size, first=size)
    identity = tile_sharded_identity(x.dtype, _chip.spread(size))
    return identity, tile_put_sharded(x, tiles), tile_put_replicated(signs, tiles)


def reflector(column: jax.Array, signs: jax.Array, pivot: Any) -> jax.Array:
    """The unit normal of the mirror that clears `column` below `pivot`, or zeros if none is needed.

    The entry at `pivot` is left negative if that of `signs` is, and otherwise positive.
    """
    places = jnp.arange(len(column))
    kept = jnp.where(places >= pivot, column, 0)
    largest = abs(kept).max()
    kept /= jnp.where(largest > 0, largest, 1)  # or the squares may overflow or vanish
    head, tail = kept[pivot], jnp.where(places > pivot, kept, 0)
    rest = (tail * tail).sum()
    goal = jnp.where(signs[pivot] < 0, -1, 1) * jnp.sqrt(head * head + rest)
    # Both are head - goal. The first keeps its digits when the two nearly cancel.
    step = jnp.where(head * goal > 0, -rest / (head + goal), head - goal)
    square = step * step + rest
    return jnp.where(places == pivot, step, tail) * jnp.where(square > 0, square**-0.5, 0)


def reflect(row: jax.Array, normal: jax.Array) -> jax.Array:
    return row - 2 * (row * normal).sum() * normal
