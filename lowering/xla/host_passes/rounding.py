"""Makes the IPU's rounding explicit: arithmetic in float32, then a `round_to` the stored type."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Kind, Op, Tensor, is_float
from ipusim.ir.ops import Family, family
from ipusim.ir.ops.exchange import all_replicas
from ipusim.ir.ops.numerics import FP8_FORMATS
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.lowering.xla.host_passes.carrying import carry_through

_FLOAT = np.dtype(np.float32)
_IPU_FORMATS = (np.dtype(np.float16), *FP8_FORMATS.values())
_NARROW_FORMATS = (*_IPU_FORMATS, np.dtype(ml_dtypes.bfloat16))

_EXACT_ELEMENTWISE = frozenset(
    ["neg", "abs", "sign", "floor", "ceil", "round", "max", "min", "select", "clamp", "rem"]
)
_COMBINING = frozenset(
    ["reduce", "pool", "scatter", "scatter_reduce", "all_reduce", "reduce_scatter"]
)
_SELECTIONS = ("max", "min", "set", "none")
# These can overflow even float32, so their infinities are overflows too.
_FAST_GROWING = frozenset(["exp", "exp2", "expm1", "sinh", "cosh", "pow", "integer_pow"])
_OPAQUE_ARITHMETIC = frozenset(["cumsum", "cumprod"])
_LARGEST_COUNTER = 4  # elements of a variable that may be a step counter or a key


def is_arithmetic(op: Op) -> bool:
    """True if the op makes new floating-point values, and does not just move or pick them."""
    if not any(is_float(tensor.dtype) for tensor in op.outputs):
        return False
    if op.kind in _COMBINING:
        return _combination(op) not in _SELECTIONS
    if op.kind == "opaque":
        return op.attrs["name"] in _OPAQUE_ARITHMETIC
    if family(op.kind) is Family.ELEMENTWISE:
        return op.kind not in _EXACT_ELEMENTWISE
    return op.kind in ("matmul", "conv", "pool_grad", "half_partials")


def _combination(op: Op) -> str | None:
    return op.attrs.get("op") or op.attrs.get("reduction")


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
        if op.kind == "cast" and _holds_exactly(op.output.dtype, op.inputs[0].dtype):
            return None

        overflows = op.kind in _FAST_GROWING or _combination(op) == "mul"
        if op.kind == "cast":
            wide = op.inputs
        elif op.kind in ("opaque", "half_partials") or _keeps_half_partials(op):
            wide, overflows = emitter.emit(op.kind, op.inputs, **op.attrs).outputs, True
        elif op.kind in ("matmul", "conv"):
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
            of=op.attrs.get("name", op.kind),
            stochastic=self.stochastic and on_ipu,
            infinity_overflows=overflows,
        )


def _keeps_half_partials(op: Op) -> bool:
    """Such an op is left for tiled execution, which ignores partials narrower than the result."""
    return op.kind in ("matmul", "conv") and op.settings.partials == "float16"


def _holds_exactly(result: np.dtype, operand: np.dtype) -> bool:
    if result == operand or operand == np.bool_:
        return True
    return result.itemsize == 2 and operand in FP8_FORMATS.values()


def _widened(emitter: Emitter, x: Tensor) -> Tensor:
    return emitter.cast(x, _FLOAT) if x.dtype in _NARROW_FORMATS else x


@dataclass(frozen=True)
class SeedRounding(Pass):
    """Gives each run of each stochastic `round_to` a seed of its own.

    All replicas draw the same bits, so whatever is equal among them stays equal.
    """

    seed: int = 0

    def run(self, program: Program) -> None:
        sites = itertools.count()
        last_ops = {graph.ops[-1] for graph in program.graphs()[:-1] if graph.ops}

        def advance(emitter: Emitter, op: Op, seed: Tensor) -> Tensor:
            if op.attrs.get("stochastic"):
                op.inputs.append(seed)
                op.attrs["site"] = next(sites)
            # What a subgraph returns is not used: replicas may differ in branch or trip count.
            if op.subgraphs or op in last_ops:
                return emitter.op("digest", seed, seed=next(sites))
            return seed

        if any(op.attrs.get("stochastic") for op in program.ops()):
            carry_through(program, lambda emitter: self._first_seed(emitter, program), advance)

    def _first_seed(self, emitter: Emitter, program: Program) -> Tensor:
        """A program is a pure function, so its seed can differ by step only as its inputs do."""
        main = program.main
        counters = [
            tensor
            for tensor in main.inputs
            if tensor.kind is Kind.VARIABLE
            and tensor.dtype.kind in "iu"
            and tensor.size <= _LARGEST_COUNTER
        ]
        counts_steps = any(main.updates.get(tensor, tensor) is not tensor for tensor in counters)
        seed = emitter.op("digest", *(counters if counts_steps else main.inputs), seed=self.seed)
        if program.replicas > 1:
            seed = emitter.op("all_reduce", seed, groups=all_replicas(program.replicas))
            seed = emitter.op("digest", seed, seed=self.seed)
        return seed
