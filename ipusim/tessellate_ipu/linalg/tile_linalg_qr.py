"""QR by Householder reflections, with a row of Q or a column of R on each tile."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ipusim.tessellate_ipu import _chip
from ipusim.tessellate_ipu._primitives import vertex
from ipusim.tessellate_ipu.core import (
    TileShardedArray,
    make_ipu_vector1d_worker_offsets,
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

__all__ = [
    "dot_product1d_p",
    "ipu_qr",
    "ipu_qr_iterations",
    "ipu_qr_shard_inputs",
    "make_ipu_vector1d_worker_offsets",
    "qr_correction_vector_p",
    "qr_householder_row_update_p",
]


def ipu_qr(x: Any, xsdiag: Any) -> tuple[TileShardedArray, TileShardedArray]:
    """Q and the transpose of R. R's diagonal has the signs of `xsdiag`, but for its last entry."""
    return ipu_qr_iterations(*ipu_qr_shard_inputs(x, xsdiag))


def ipu_qr_shard_inputs(x: Any, xsdiag: Any) -> Placed:
    """The operands of `ipu_qr_iterations`, on their tiles."""
    return place(square_matrix(x).T, xsdiag)


def ipu_qr_iterations(
    Q: TileShardedArray, RT: TileShardedArray, sdiag_full: TileShardedArray
) -> tuple[TileShardedArray, TileShardedArray]:
    """Both matrices take the same reflections from the right, so they are worked on as one.

    Every tile finds the mirror for itself, which saves a second exchange in each step.
    """
    size, rows = len(Q), TileShardedArray.concatenate([Q, RT])
    signs = tile_put_replicated(sdiag_full.array[0], rows.tiles)

    def step(pivot: jax.Array, rows: TileShardedArray) -> TileShardedArray:
        def householder(row: jax.Array, column: jax.Array, signs: jax.Array) -> jax.Array:
            return reflect(row, reflector(column, signs, pivot))

        column = tile_put_replicated(rows.array[size + pivot], rows.tiles)
        work = vertex(
            "householder",
            householder,
            passes=REFLECTOR_PASSES + REFLECT_PASSES,
            scalars=REFLECTOR_SCALARS + REFLECT_SCALARS,
        )
        return tile_map(work, rows, column, signs)

    rows = lax.fori_loop(0, size - 1, step, rows)
    return rows[:size], rows[size:]


def _partial_products(x: jax.Array, y: jax.Array) -> jax.Array:
    """Sums that add up to the dot product: two for each worker."""
    lanes = 2 * _chip.current().workers
    return jnp.pad(x * y, (0, -len(x) % lanes)).reshape(-1, lanes).sum(axis=0)


def _correction(column: jax.Array, signs: jax.Array, col_idx: int) -> tuple[jax.Array, jax.Array]:
    """A Householder vector that is not normalised, and two over its squared length."""
    kept = column.at[:col_idx].set(0)
    vector = kept.at[col_idx].add(-signs[col_idx] * jnp.sqrt((kept * kept).sum()))
    return vector, 2 / (vector * vector).sum(keepdims=True)


def _row_update(
    row: jax.Array, vector: jax.Array, weight: jax.Array, scale: jax.Array, start_idx: int
) -> jax.Array:
    return jnp.concatenate([row[:start_idx], row[start_idx:] - weight[0] * scale[0] * vector])


# The pieces from which programs build reflections of their own.
dot_product1d_p = vertex("dot_product1d", _partial_products, passes=2)
qr_correction_vector_p = vertex(
    "qr_correction_vector", _correction, passes=3, scalars=REFLECTOR_SCALARS
)
qr_householder_row_update_p = vertex("qr_householder_row_update", _row_update, passes=2, scalars=3)
