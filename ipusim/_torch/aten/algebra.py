"""Linear algebra. A singular matrix gives infinities or NaN, where PyTorch would raise."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg

from ipusim._torch.aten.registry import aten

aten("linalg_inv", is_typed=False)(lambda x: jnp.linalg.inv(x))
aten("linalg_det", is_typed=False)(lambda x: jnp.linalg.det(x))
aten("linalg_slogdet", is_typed=False)(lambda x: tuple(jnp.linalg.slogdet(x)))
aten("linalg_matrix_exp")(lambda x: linalg.expm(x))


@aten("logdet", is_typed=False)
def logdet(x: Array) -> Array:
    sign, size = jnp.linalg.slogdet(x)
    return jnp.where(sign < 0, jnp.nan, size)


@aten("linalg_cholesky", is_typed=False)
def cholesky(x: Array, upper: bool = False) -> Array:
    return jnp.linalg.cholesky(x, upper=upper)


@aten("linalg_solve", is_typed=False)
def solve(x: Array, B: Array, left: bool = True) -> Array:
    if not left:
        return jnp.linalg.solve(x.mT, B.mT).mT
    is_vector = B.ndim == 1 or B.shape == x.shape[:-1]
    return jnp.linalg.solve(x, B[..., None])[..., 0] if is_vector else jnp.linalg.solve(x, B)


@aten("linalg_solve_triangular")
def solve_triangular(
    x: Array, B: Array, out: Any, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    x, B = jnp.broadcast_to(x, out.shape[:-2] + x.shape[-2:]), jnp.broadcast_to(B, out.shape)
    return lax.linalg.triangular_solve(
        x, B, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )
