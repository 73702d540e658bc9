"""Ops that make the IPU's number formats, rounding modes and traps explicit."""

import ml_dtypes
import numpy as np

from ipusim.ir.graph import Op, Spec, Trait
from ipusim.ir.ops.elementwise import Elementwise
from ipusim.ir.ops.registry import define, require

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


@define("pow2_scale", Trait.ELEMENTWISE, Trait.ARITHMETIC)
class Pow2Scale(Elementwise):
    """The factor of an FP8 tensor. It is NaN for an exponent outside `LOG2_SCALES`."""

    def infer(self, log2_scale: Spec) -> Spec:
        require(log2_scale == ((), np.dtype(np.int32)), "the scale is an int32 scalar")
        return Spec((), np.dtype(np.float32))


@define("round_to", Trait.ELEMENTWISE, Trait.ARITHMETIC)
class RoundTo(Elementwise):
    """Stores the float32 result `of` an op. If it is stochastic, a pass adds a seed operand."""

    dtype: np.dtype
    overflow: str  # "saturate", "nan" or "inf"
    of: str
    stochastic: bool = False
    infinity_overflows: bool = False  # if not, an infinity is kept
    site: int = 0  # tells this op's random bits from those of others with the same seed

    @property
    def traits(self) -> frozenset[Trait]:
        return self._traits | {Trait.RANDOM} if self.stochastic else self._traits

    def infer(self, x: Spec, *seed: Spec) -> Spec:
        require(x.dtype == np.float32, "rounds float32 values")
        is_known = self.overflow in ("saturate", "nan", "inf")
        require(is_known, f"unknown overflow mode {self.overflow!r}")
        require(seed in ((), (SEED,)), "the seed is a uint32 scalar")
        return Spec(x.shape, np.dtype(self.dtype))


@define("digest", Trait.COMPUTE)
class Digest(Op):
    """A number that changes with `seed` and with any element of any operand."""

    seed: int

    def infer(self, *operands: Spec) -> Spec:
        return SEED


@define("first_fault", Trait.COMPUTE)
class FaultCode(Op):
    def infer(self, *operands: Spec) -> Spec:
        return FAULT


@define("check_scale", Trait.COMPUTE)
class CheckScale(FaultCode):
    code: int


@define("check_floats", Trait.COMPUTE)
class CheckFloats(FaultCode):
    """`code` if the first operand reaches `limit` but the rest are finite; `code + 1` for NaN."""

    code: int
    limit: float
    elementwise: bool
