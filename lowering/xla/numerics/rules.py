"""The JAX rules of the ops in `ir.ops.numerics`."""

import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.graph import Op
from ipusim.ir.ops.numerics import LOG2_SCALES
from ipusim.lowering.xla.numerics.rounding import mix, round_to, spread_positions
from ipusim.lowering.xla.rules import rule


def pow2_scale(log2_scale: Array) -> Array:
    factor = lax.bitcast_convert_type((jnp.asarray(log2_scale) + 127) << 23, np.float32)
    return jnp.where(_in_range(log2_scale), factor, np.float32(np.nan))


def _in_range(log2_scale: Array) -> Array:
    return (log2_scale >= LOG2_SCALES[0]) & (log2_scale <= LOG2_SCALES[-1])


@rule("pow2_scale")
def _pow2_scale(op: Op, log2_scale: Array) -> Array:
    return pow2_scale(log2_scale)


@rule("round_to")
def _round_to(op: Op, x: Array, seed: Array | None = None) -> Array:
    attrs = op.attrs
    return round_to(x, seed, attrs["dtype"], attrs["overflow"], attrs["infinity_overflows"])


@rule("digest")
def _digest(op: Op, *operands: Any) -> Array:
    digest = jnp.uint32(zlib.crc32(str(op.attrs["seed"]).encode()))
    for x in map(jnp.asarray, operands):
        if jnp.issubdtype(x.dtype, jnp.inexact):
            x = lax.bitcast_convert_type(x.real.astype(np.float32), np.uint32)
        hashes = mix(x.astype(np.uint32) + spread_positions(x.shape, digest))
        digest = mix(digest + jnp.sum(hashes, dtype=np.uint32))
    return digest


@rule("check_floats")
def _check_floats(op: Op, fault: Array, x: Array, *operands: Array) -> Array:
    code = op.attrs["code"]
    x = jnp.asarray(x, np.float32 if x.dtype.itemsize < 4 else x.dtype)
    overflowed = jnp.abs(x) >= op.attrs["limit"]
    for operand in operands:
        # An infinity that came in, such as a mask's, is no overflow.
        infinite = jnp.isinf(operand)
        overflowed &= ~(infinite if op.attrs["limit"] < np.inf else jnp.any(infinite))
    found = jnp.where(jnp.any(overflowed), code, jnp.where(jnp.any(jnp.isnan(x)), code + 1, 0))
    return _first(fault, found)


@rule("check_scale")
def _check_scale(op: Op, fault: Array, log2_scale: Array) -> Array:
    return _first(fault, jnp.where(_in_range(log2_scale), 0, op.attrs["code"]))


def _first(earlier: Array, found: Array) -> Array:
    return jnp.where(earlier != 0, earlier, found.astype(np.int32))
