"""Reduction to Hessenberg form by Householder reflections, with a row on each tile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim.tessellate_ipu._primitives import vertex
from ipusim.tessellate_ipu.core import (
    TileShardedArray,
    tile_constant_sharded,
    tile_map,
    tile_put_replicated,
)
from ipusim.tessellate_ipu.linalg._householder import (
    REFLECT_PASSES,
    REFLECT_SCALARS,
    REFLECTOR_PASSES,
    REFLECTOR_SCALARS,
    Placed,
    place,
    reflect,
    reflector,
    square_matrix,
)

Pair = tuple[TileShardedArray, TileShardedArray]


def ipu_hessenberg(x: Any) -> Pair:
    """Q and H, with `x = Q @ H @ Q.T`. H is zero below its first subdiagonal, up to rounding."""
    x = square_matrix(x)
    return ipu_hessenberg_iterations(*ipu_hessenberg_shard_inputs(x, jnp.sign(jnp.diag(x))))


def ipu_hessenberg_shard_inputs(x: Any, xsdiag: Any) -> Placed:
    """The operands of `ipu_hessenberg_iterations`, on their tiles."""
    return place(square_matrix(x), xsdiag)


def ipu_hessenberg_iterations(
    Q: TileShardedArray, R: TileShardedArray, sdiag_full: TileShardedArray
) -> Pair:
    """A reflection from the right stays within rows. One from the left needs a sum over tiles."""
    numbers = tile_constant_sharded(np.arange(len(R), dtype=np.int32), R.tiles)

    def step(pivot: jax.Array, matrices: Pair) -> Pair:
        def from_right(row: jax.Array, column: jax.Array, signs: jax.Array, number: Any) -> Any:
            normal = reflector(column, signs, pivot)
            row, weight = reflect(row, normal), normal[number]
            return row, normal, weight, weight * row

        pick = vertex("pick", lambda row: row[pivot - 1], scalars=3)
        right = vertex(
            "from_right",
            from_right,
            passes=REFLECTOR_PASSES + REFLECT_PASSES + 1,
            scalars=REFLECTOR_SCALARS + REFLECT_SCALARS,
        )
        q, h = matrices
        column = tile_put_replicated(tile_map(pick, h).array, h.tiles)
        h, normal, weights, shares = tile_map(right, h, column, sdiag_full, numbers)
        total = tile_put_replicated(shares.array.sum(axis=0), h.tiles)
        q = tile_map(_REFLECT, q, tile_put_replicated(normal.array[0], q.tiles))
        return q, tile_map(_FROM_LEFT, h, weights, total)

    return lax.fori_loop(1, len(R) - 1, step, (Q, R))


def _from_left(row: jax.Array, weight: jax.Array, total: jax.Array) -> jax.Array:
    return row - 2 * weight * total


_REFLECT = vertex("reflect", reflect, passes=REFLECT_PASSES, scalars=REFLECT_SCALARS)
_FROM_LEFT = vertex("from_left", _from_left, passes=2, scalars=2)
