"""Makes the IPU's rounding explicit: arithmetic in float32, then a `round_to` the stored type."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Residence, Tensor, Trait, is_float
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.numerics import FP8_FORMATS, SEED, RoundTo
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.ops.registry import Combining
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Port, Role
from ipusim.ir.program import Program
from ipusim.lowering.xla.host_passes.carrying import carry_through
from ipusim.lowering.xla.host_passes.partials import InHalves

_FLOAT = np.dtype(np.float32)
_IPU_FORMATS = (np.dtype(np.float16), *FP8_FORMATS.values())
_NARROW_FORMATS = (*_IPU_FORMATS, np.dtype(ml_dtypes.bfloat16))

RUN_SEED = "<seed of the run>"
# These can overflow even float32, so their infinities are overflows too.
_FAST_GROWING = frozenset(["exp", "exp2", "expm1", "sinh", "cosh", "pow", "integer_pow"])


def is_arithmetic(op: Op) -> bool:
    """True if the op makes new floating-point values, and does not just move or pick them."""
    return op.has(Trait.ARITHMETIC) and any(is_float(tensor.dtype) for tensor in op.outputs)


@dataclass(frozen=True)
class RoundResults(Pass):
    """`overflow` is "saturate", "nan" or "inf". Stochastic rounding needs `SeedRounding` next."""

    overflow: str
    stochastic: bool = False

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            rewrite(graph, self._round)

    def _round(self, emitter: Emitter, op: Op) -> Sequence[Tensor] | None:
        if not is_arithmetic(op):
            return None
        narrow = any(tensor.dtype in _NARROW_FORMATS for tensor in op.outputs)
        # Left alone, a float32 product would be fused, unrounded, into the sum that follows it.
        if not narrow and not (op.kind in ("mul", "square") and op.output.dtype == _FLOAT):
            return None
        if isinstance(op, Cast) and _holds_exactly(op.output.dtype, op.inputs[0].dtype):
            return None

        overflows = op.kind in _FAST_GROWING or (
            isinstance(op, Combining) and op.combination == "mul"
        )
        if isinstance(op, Cast):
            wide = op.inputs
        elif isinstance(op, Opaque | InHalves) or _keeps_half_partials(op):
            wide, overflows = emitter.emit(op.kind, op.inputs, **op.attrs).outputs, True
        elif op.has(Trait.PRODUCT):
            wide = emitter.emit(op.kind, op.inputs, **op.attrs | {"dtype": _FLOAT}).outputs
        else:
            operands = [_widened(emitter, tensor) for tensor in op.inputs]
            wide = emitter.emit(op.kind, operands, **op.attrs).outputs
        return [
            self._stored(emitter, value, old.dtype, op, overflows)
            for value, old in zip(wide, op.outputs, strict=True)
        ]

    def _stored(
        self, emitter: Emitter, value: Tensor, dtype: np.dtype, op: Op, overflows: bool
    ) -> Tensor:
        if dtype not in (*_NARROW_FORMATS, _FLOAT):
            return value
        on_ipu = dtype in _IPU_FORMATS
        return emitter.op(
            "round_to",
            emitter.cast(value, _FLOAT),
            dtype=dtype,
            overflow=self.overflow if on_ipu else "inf",
            of=op.title,
            stochastic=self.stochastic and on_ipu,
            infinity_overflows=overflows,
        )


def _keeps_half_partials(op: Op) -> bool:
    """Such an op is left for tiled execution, which ignores partials narrower than the result."""
    return op.has(Trait.PRODUCT) and op.settings.partials == "float16"


def _holds_exactly(result: np.dtype, operand: np.dtype) -> bool:
    if result == operand or operand == np.bool_:
        return True
    return result.itemsize == 2 and operand in FP8_FORMATS.values()


def _widened(emitter: Emitter, x: Tensor) -> Tensor:
    return emitter.cast(x, _FLOAT) if x.dtype in _NARROW_FORMATS else x


@dataclass(frozen=True)
class SeedRounding(Pass):
    """Gives each run of each stochastic `round_to` a seed of its own.

    They all derive from a new input, `RUN_SEED`. Every replica gets the same one, so whatever is
    equal among replicas stays equal.
    """

    follows = ("RoundResults",)

    def run(self, program: Program) -> None:
        sites = itertools.count()
        last_ops = {graph.ops[-1] for graph in program.graphs()[:-1] if graph.ops}

        def advance(emitter: Emitter, op: Op, seed: Tensor) -> Tensor:
            if isinstance(op, RoundTo) and op.stochastic:
                op.inputs.append(seed)
                op.site = next(sites)
            # What a subgraph returns is not used: replicas may differ in branch or trip count.
            if op.subgraphs or op in last_ops:
                return emitter.op("digest", seed, seed=next(sites))
            return seed

        def first_seed(emitter: Emitter) -> Tensor:
            seed = emitter.parameter(SEED)
            program.declare(seed, RUN_SEED, Residence.HOST, Port(Role.SEED))
            return seed

        if any(isinstance(op, RoundTo) and op.stochastic for op in program.ops()):
            carry_through(program, first_seed, advance)
