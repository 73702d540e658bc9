"""Eigenvectors of a symmetric matrix by Jacobi rotations, with a pair of columns on each tile.

Rows and columns change places after every round, as the players of a round-robin tournament do.
So tile t always rotates places 2t and 2t + 1, and after a sweep all are back where they began.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim.tessellate_ipu import _chip
from ipusim.tessellate_ipu._primitives import CppVertex, poplar_only, vertex
from ipusim.tessellate_ipu.core import (
    TileShardedArray,
    tile_constant_sharded,
    tile_gather,
    tile_map,
    tile_put_replicated,
    tile_put_sharded,
)
from ipusim.tessellate_ipu.lax.tile_lax_small_dot import rotation2d
from ipusim.tessellate_ipu.linalg._householder import square_matrix

_ANGLE_SCALARS = 20  # five loads, two stores, and the arithmetic of `_annihilating`


def ipu_eigh(
    x: Any,
    *,
    lower: bool = True,
    symmetrize_input: bool = False,
    sort_eigenvalues: bool = True,
    num_iters: int = 1,
) -> tuple[jax.Array, jax.Array]:
    """The eigenvectors as columns, then the eigenvalues, after `num_iters` sweeps.

    One sweep, the default, is far from converged. Only the triangle that `lower` names is read,
    unless `symmetrize_input` asks for the mean of both.
    """
    x = square_matrix(x)
    if symmetrize_input:
        x = (x + x.T) / 2
    else:
        x = jnp.where(jnp.tri(len(x), dtype=bool) == lower, x, x.T)
    rotated, vectors = ipu_jacobi_eigh(x, num_iters)
    values = jnp.diag(rotated)
    if sort_eigenvalues:
        order = jnp.argsort(values)
        vectors, values = vectors[order], values[order]
    return vectors.T, values


def ipu_jacobi_eigh(x: Any, num_iters: int = 1) -> tuple[jax.Array, jax.Array]:
    """`V.T @ x @ V`, which tends to a diagonal, and `V.T`, after `num_iters` sweeps."""
    x = square_matrix(x)
    size = len(x)
    even = size + size % 2  # A row and a column of zeros are never rotated into the others.
    tiles = _chip.spread(even // 2)
    column_tiles = tuple(tile for tile in tiles for _ in range(2))
    seats = jacobi_initial_rotation_set(even)
    own_seats, moves = tile_constant_sharded(seats, tiles), jacobi_next_rotation_set(seats).ravel()

    def angle(pair: jax.Array, seats: jax.Array) -> jax.Array:
        return _annihilating(seats, pair[0, 0], pair[1, 0])

    def rotate(pair: jax.Array, own: jax.Array, angles: jax.Array) -> jax.Array:
        pair = jnp.stack(rotation2d(own, pair[0], pair[1]))
        rows = pair[:, 0].reshape(2, -1, 2)
        rows = jnp.stack(rotation2d(angles.T, rows[..., 0], rows[..., 1]), axis=-1)
        return jnp.stack([rows.reshape(2, even)[:, moves], pair[:, 1]], axis=1)

    def one_round(_: jax.Array, pairs: TileShardedArray) -> TileShardedArray:
        own = tile_map(vertex("angle", angle, scalars=_ANGLE_SCALARS), pairs, own_seats)
        pairs = tile_map(
            vertex("rotate", rotate, passes=4), pairs, own, tile_put_replicated(own.array, tiles)
        )
        columns = TileShardedArray(pairs.array.reshape(even, 2, even), column_tiles)
        moved = tile_gather(columns, moves, column_tiles)
        return tile_put_sharded(moved.array.reshape(pairs.shape), tiles)

    # Each column of the matrix travels with the same column of V.
    both = jnp.stack([jnp.pad(x.T, (0, even - size)), jnp.eye(even, dtype=x.dtype)], axis=1)
    pairs = tile_put_sharded(both.reshape(-1, 2, 2, even), tiles)
    both = lax.fori_loop(0, num_iters * (even - 1), one_round, pairs).array.reshape(both.shape)
    return both[:size, 0, :size].T, both[:size, 1, :size]


def jacobi_initial_rotation_set(N: int) -> np.ndarray:
    """The pairs of the first round: 0 with 1, 2 with 3, and so on."""
    return np.arange(N, dtype=np.uint32).reshape(-1, 2)


def jacobi_next_rotation_set(rot: np.ndarray) -> np.ndarray:
    """The pairs of the next round. The first player sits still, and the rest move round a table."""
    table = np.concatenate([rot[:, 0], rot[::-1, 1]])
    table[1:] = np.roll(table[1:], 1)
    return np.stack([table[: len(rot)], table[len(rot) :][::-1]], axis=1)


def _annihilating(pq: jax.Array, pcol: jax.Array, qcol: jax.Array) -> jax.Array:
    """The cosine and sine of the smaller rotation that clears entry (p, q)."""
    p, q = pq
    gap, twice = qcol[q] - pcol[p], 2 * pcol[q]
    span = abs(gap) + jnp.hypot(gap, twice)
    tangent = jnp.where(gap < 0, -twice, twice) / jnp.where(span > 0, span, 1)
    cosine = lax.rsqrt(1 + tangent * tangent)
    return jnp.stack([cosine, cosine * tangent])


jacobi_sym_schur2_p = vertex("jacobi_sym_schur2", _annihilating, scalars=_ANGLE_SCALARS)

# These work on columns that carry their own index, as only TessellateIPU's C++ lays them out.
jacobi_update_first_step_p = CppVertex("JacobiUpdateFirstStep")
jacobi_update_second_step_p = CppVertex("JacobiUpdateSecondStep")
jacobi_update_eigenvectors_p = CppVertex("JacobiUpdateEigenvectors")
tile_sharded_pq_columns = poplar_only("tile_sharded_pq_columns")
