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
) -> Spec:
    """Stores the float32 result `of` an op. On `overflow` it gives "saturate", "nan" or "inf".

    An infinity is kept, unless it can only have come from overflow. A seed is added by a pass.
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
def _check_floats(
    fault: Spec, x: Spec, *operands: Spec, code: int, limit: float = float("inf")
) -> Spec:
    """An earlier fault; else `code` if `x` reaches `limit` and no operand is infinite; else
    `code + 1` if `x` holds a NaN."""
    return FAULT


@define("check_scale", Family.COMPUTE)
def _check_scale(fault: Spec, log2_scale: Spec, *, code: int) -> Spec:
    """An earlier fault, or else `code` if the scale is out of range."""
    return FAULT
