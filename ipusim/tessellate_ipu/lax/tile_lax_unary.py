"""Primitives of one operand that JAX does not have."""

from jax import lax

import ipusim.tiles
from ipusim.tessellate_ipu._primitives import in_place, poplar_only
from ipusim.tiles import TileShardedArray
from ipusim.tiles._array import check_sharded

abs_inplace_p = in_place(lax.abs)
asin_inplace_p = in_place(lax.asin)
cbrt_inplace_p = in_place(lax.cbrt)
ceil_inplace_p = in_place(lax.ceil)
erf_inplace_p = in_place(lax.erf)
exp_inplace_p = in_place(lax.exp)
expm1_inplace_p = in_place(lax.expm1)
floor_inplace_p = in_place(lax.floor)
is_finite_inplace_p = in_place(lax.is_finite)
log1p_inplace_p = in_place(lax.log1p)
log_inplace_p = in_place(lax.log)
neg_inplace_p = in_place(lax.neg)
population_count_inplace_p = in_place(lax.population_count)
round_inplace_p = in_place(lax.round)
rsqrt_inplace_p = in_place(lax.rsqrt)
sign_inplace_p = in_place(lax.sign)
sin_inplace_p = in_place(lax.sin)
sqrt_inplace_p = in_place(lax.sqrt)
tan_inplace_p = in_place(lax.tan)

ipu_unary_primitive_translation = poplar_only("ipu_unary_primitive_translation")
make_unary1d_vertex_fullname = poplar_only("make_unary1d_vertex_fullname")


def tile_copy(input: TileShardedArray) -> TileShardedArray:
    """A copy of each entry on its own tile, which a report costs."""
    check_sharded("tile_copy", [input])
    return ipusim.tiles.tile_gather(input, range(len(input)), input.tiles)
