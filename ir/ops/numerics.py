"""Ops that make the IPU's number formats, rounding modes and traps explicit."""

import ml_dtypes
import numpy as np

from ipusim.ir.graph import Spec
from ipusim.ir.ops.registry import Family, define, require

FP8_FORMATS = {
    "143": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "152": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
LOG2_SCALES = range(-32, 32)
SEED = Spec((), np.dtype(np.uint32))
# Zero, or else the position, from 1, of the first fault's message.
FAULT = Spec((), np.dtype(np.int32))


def overflow_threshold(dtype: np.dtype) -> float:
    """Half a step above the largest value."""
    if dtype.itemsize >= 4:
        return np.inf
    info = ml_dtypes.finfo(dtype)
    return float(info.max) + 2.0 ** (info.maxexp - 2 - info.nmant)


@define("pow2_scale", Family.ELEMENTWISE)
def _pow2_scale(log2_scale: Spec) -> Spec:
    """The factor of an FP8 tensor. It is NaN for an exponent outside `LOG2_SCALES`."""
    require(log2_scale == ((), np.dtype(np.int32)), "the scale is an int32 scalar")
    return Spec((), np.dtype(np.float32))


@define("round_to", Family.ELEMENTWISE)
def _round_to(
    x: Spec,
    *seed: Spec,
    dtype: np.dtype,
    overflow: str,
    of: str,
    stochastic: bool = False,
    infinity_overflows: bool = False,
    site: int = 0,
) -> Spec:
    """Stores the float32 result `of` an op. On `overflow` it gives "saturate", "nan" or "inf".

    An infinity is kept, unless it can only have come from overflow. A pass adds the seed, and
    the `site` that tells this op's bits from those of others with the same seed.
    """
    require(x.dtype == np.float32, "rounds float32 values")
    require(overflow in ("saturate", "nan", "inf"), f"unknown overflow mode {overflow!r}")
    require(seed in ((), (SEED,)), "the seed is a uint32 scalar")
    return Spec(x.shape, np.dtype(dtype))


@define("digest", Family.COMPUTE)
def _digest(*operands: Spec, seed: int) -> Spec:
    """A number that changes with `seed` and with any element of any operand."""
    return SEED


@define("check_floats", Family.COMPUTE)
def _check_floats(x: Spec, *operands: Spec, code: int, limit: float, elementwise: bool) -> Spec:
    """`code` if `x` reaches `limit` but its operands are finite, or `code + 1` if it is NaN."""
    return FAULT


@define("check_scale", Family.COMPUTE)
def _check_scale(log2_scale: Spec, *, code: int) -> Spec:
    return FAULT


@define("first_fault", Family.COMPUTE)
def _first_fault(*faults: Spec) -> Spec:
    return FAULT
