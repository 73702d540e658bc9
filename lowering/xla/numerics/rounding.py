"""Rounding float32 values to a narrower format, to the nearest or stochastically."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.ops.numerics import overflow_threshold

_MANTISSA_BITS, _BIAS, _EXPONENT_MASK = 23, 127, 0x7F800000  # of float32
_GOLDEN = 0x9E3779B1  # 2**32 over the golden ratio: consecutive multiples lie far apart


def round_to(
    x: Array, chance: Array | None, dtype: Any, overflow: str, infinity_overflows: bool = False
) -> Array:
    """`x` as `dtype`. By a `uniform` chance, a value goes to each neighbour in proportion to how
    near it is. Written out in arithmetic, because XLA may drop a plain cast and its way back.
    """
    info = jnp.finfo(dtype)
    if dtype == np.float32:
        return jnp.where(x == x, x, np.float32(np.nan))  # a barrier to fused multiply-add
    if info.nexp == 8:
        return lax.reduce_precision(x, info.nexp, info.nmant).astype(dtype)

    if overflow != "inf":
        x = within_range(x, dtype, overflow, dtype == np.float16 and not infinity_overflows)
    # The spacing of the format at x is a power of two, and is constant below the smallest normal.
    exponent = lax.bitcast_convert_type(x, np.int32) & _EXPONENT_MASK
    exponent = jnp.maximum(exponent, (info.minexp + _BIAS) << _MANTISSA_BITS)
    negated = np.uint32((2 * _BIAS + info.nmant) << _MANTISSA_BITS) - exponent.astype(np.uint32)
    per_spacing = lax.bitcast_convert_type(negated, np.float32)
    steps = x * per_spacing
    if chance is None:
        whole = lax.round(steps, lax.RoundingMethod.TO_NEAREST_EVEN)
    else:
        below = jnp.floor(steps)
        whole = jnp.where(steps - below > chance, below + 1, below)
    # XLA repeats cheap producers inside each of their readers, but never a division. Ending on
    # one keeps it from repeating all of this, and all the rounded ops before it.
    return (whole / per_spacing).astype(dtype)


def within_range(x: Array, dtype: Any, overflow: str, keep_infinity: bool) -> Array:
    largest, size = np.float32(jnp.finfo(dtype).max), jnp.abs(x)
    limited = lax.clamp(-largest, x, largest)
    if overflow == "nan":
        limited = jnp.where(
            size >= overflow_threshold(np.dtype(dtype)), np.float32(np.nan), limited
        )
    return jnp.where(size == np.inf, x, limited) if keep_infinity else limited


def mix(bits: Array) -> Array:
    """An integer hash: the finaliser of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)


def spread_positions(shape: tuple[int, ...], start: Array) -> Array:
    """`start` plus a multiple of each element's flat position, made without a reshape."""
    total = jnp.broadcast_to(start, shape)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) * _GOLDEN % 2**32)
        total += lax.broadcasted_iota(np.uint32, shape, axis) * stride
    return total


def uniform(seed: Array, salt: np.uint32, shape: tuple[int, ...]) -> Array:
    """24 random bits an element, in [0, 1). Threefry would take longer than the op itself.

    The roundings that XLA fuses share one hash, and each takes the top of its own multiple of it.
    """
    bits = mix(spread_positions(shape, seed)) * (salt | 1)
    return (bits >> 8).astype(np.int32).astype(np.float32) * np.float32(2.0**-24)
