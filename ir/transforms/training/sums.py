"""What running sums are kept in. One in 16 bits stalls once a term is below its rounding."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Purpose, Tensor, is_float
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

FLOAT = np.dtype(np.float32)


def sum_type(dtype: np.dtype, narrow_sums: np.dtype = FLOAT) -> np.dtype:
    return narrow_sums if is_float(dtype) and dtype.itemsize < 4 else dtype


def as_term(e: Emitter, x: Tensor, dtype: np.dtype, makers: Mapping[Tensor, Op]) -> Tensor:
    """`x` in the type of a sum. A sum that was itself kept in that type is not rounded first."""
    maker = makers.get(x)
    source = maker.inputs[0] if isinstance(maker, Cast) else x
    is_wide_sum = source.dtype == dtype and source.purpose is Purpose.ACCUMULATOR
    return source if is_wide_sum else e.cast(x, dtype)


@dataclass(frozen=True)
class WidenAccumulators(Pass):
    """Gives `dtype` to the accumulators of narrow floats that name no type of their own."""

    dtype: np.dtype

    follows = ("Autodiff",)
    precedes = ("SplitAccumulators", "Offload", "MainLoops")

    def run(self, program: Program) -> None:
        rewrite(program.main, self._widen)

    def _widen(self, e: Emitter, op: Op) -> list[Tensor] | None:
        if not isinstance(op, Accumulate) or op.dtype is not None:
            return None
        (x,) = op.inputs
        if (wide := sum_type(x.dtype, self.dtype)) == x.dtype:
            return None
        return [e.cast(e.op("accumulate", x, dtype=wide), x.dtype)]
