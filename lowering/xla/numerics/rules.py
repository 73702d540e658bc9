"""The JAX rules of the ops in `ir.ops.numerics`."""

import functools
import hashlib
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.graph import Op
from ipusim.ir.ops.numerics import LOG2_SCALES, CheckFloats, CheckScale, Digest, RoundTo
from ipusim.lowering.xla.numerics.rounding import mix, round_to, spread_positions, uniform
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
def _round_to(op: RoundTo, x: Array, seed: Array | None = None) -> Array:
    chance = None if seed is None else uniform(seed, _salt("site", op.site), np.shape(x))
    return round_to(x, chance, op.dtype, op.overflow, op.infinity_overflows)


@rule("digest")
def _digest(op: Digest, *operands: Any) -> Array:
    return digest(operands, op.seed)


def digest(operands: Iterable[Any], seed: int) -> Array:
    # XLA copies cheap scalar code into each of its readers, so this is kept shallow.
    sums = [_salt("seed", seed)]
    for position, x in enumerate(map(jnp.asarray, operands)):
        if jnp.issubdtype(x.dtype, jnp.inexact):
            x = lax.bitcast_convert_type(x.real.astype(np.float32), np.uint32)
        hashes = mix(x.astype(np.uint32) + spread_positions(x.shape, _salt("operand", position)))
        sums.append(jnp.sum(hashes, dtype=np.uint32))
    return jnp.sum(mix(jnp.stack(sums)), dtype=np.uint32)


def _salt(purpose: str, number: int) -> Any:
    digest = hashlib.blake2s(f"{purpose} {number}".encode(), digest_size=4).digest()
    return np.uint32(int.from_bytes(digest))


@rule("check_floats")
def _check_floats(op: CheckFloats, x: Array, *operands: Array) -> Array:
    x = jnp.asarray(x, np.float32 if x.dtype.itemsize < 4 else x.dtype)
    size = jnp.abs(x)
    # An infinity that came in, such as a mask's, is no overflow.
    infinite = [jnp.isinf(y) if op.elementwise else jnp.isinf(y).any() for y in operands]
    inherited = (size == np.inf) & functools.reduce(operator.or_, infinite, jnp.bool_(False))
    code = np.int32(op.code)
    overflow = jnp.where((size >= op.limit) & ~inherited, code, 0)
    return jnp.max(jnp.where(x != x, code + 1, overflow), initial=0)


@rule("check_scale")
def _check_scale(op: CheckScale, log2_scale: Array) -> Array:
    return jnp.where(_in_range(log2_scale), 0, np.int32(op.code))


@rule("first_fault")
def _first_fault(op: Op, *faults: Array) -> Array:
    codes = jnp.stack(faults)
    return codes[jnp.argmax(codes != 0)]
