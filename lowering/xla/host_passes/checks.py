"""Checks at run time, whose first failure leaves the program as one more output."""

import itertools
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Op, Tensor, Trait, is_float
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.numerics import FAULT, LOG2_SCALES, Pow2Scale, RoundTo, overflow_threshold
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Anchor
from ipusim.ir.program import Program
from ipusim.lowering.xla.host_passes.carrying import carry_through
from ipusim.lowering.xla.host_passes.rounding import is_arithmetic


@dataclass(frozen=True)
class AddChecks(Pass):
    """Sets `Program.faults`: for floats that overflow or are NaN, and FP8 scales out of range."""

    floats: bool
    scales: bool

    follows = ("RoundResults", "SeedRounding")

    def run(self, program: Program) -> None:
        checker = _Checker(program, self.floats, self.scales)
        fault = carry_through(program, lambda emitter: emitter.full(FAULT), checker.advance)
        if checker.messages:
            program.add_output(fault, "<first fault>", Anchor())
            program.faults = tuple(checker.messages)


class _Checker:
    """Checks are independent, and gathered once a stretch: a chain of them is slow to compile."""

    def __init__(self, program: Program, floats: bool, scales: bool) -> None:
        self.messages: list[str] = []
        self._floats, self._scales = floats, scales
        self._pending: list[Tensor] = []
        self._ends_of_stretches = {
            op
            for graph in program.graphs()
            for op, following in itertools.zip_longest(graph.ops, graph.ops[1:])
            if following is None or following.subgraphs
        }
        # Saturation hides an overflow, so a rounded result is checked before it is stored.
        self._stored_as = {
            op.inputs[0]: op.output.dtype
            for op in program.ops()
            if isinstance(op, RoundTo) and op.of != "cast"
        }

    def advance(self, emitter: Emitter, op: Op, fault: Tensor) -> Tensor:
        if op.subgraphs:
            return op.outputs[0]
        if isinstance(op, Pow2Scale):
            if self._scales:
                self._check_scale(emitter, op)
        elif self._floats and _may_fault(op):
            for result in (y for y in op.outputs if is_float(y.dtype)):
                self._check_floats(emitter, op, result)
        if self._pending and op in self._ends_of_stretches:
            fault = emitter.op("first_fault", fault, *self._pending)
            self._pending = []
        return fault

    def _check_scale(self, emitter: Emitter, op: Op) -> None:
        self.messages.append(
            f"The FP8 log2_scale{_place(op)} is out of range. Keep it between "
            f"{LOG2_SCALES[0]} and {LOG2_SCALES[-1]}."
        )
        self._pending.append(emitter.op("check_scale", *op.inputs, code=len(self.messages)))

    def _check_floats(self, emitter: Emitter, op: Op, result: Tensor) -> None:
        dtype = self._stored_as.get(result, result.dtype)
        name = op.of if isinstance(op, RoundTo) else op.title
        what = f"Floating-point check: {name}{_place(op)}"
        self.messages += [
            f"{what} overflowed {dtype} or divided by zero. Scale the values, use a wider type, "
            "or turn floating_point_checks off.",
            f"{what} gave NaN. Check its operands, or turn floating_point_checks off.",
        ]
        check = emitter.op(
            "check_floats",
            op.inputs[0] if isinstance(op, RoundTo) else result,
            *(x for x in op.inputs if is_float(x.dtype)),
            code=len(self.messages) - 1,
            limit=overflow_threshold(dtype),
            elementwise=op.has(Trait.ELEMENTWISE),
        )
        self._pending.append(check)


def _may_fault(op: Op) -> bool:
    if isinstance(op, RoundTo):
        return op.of == "cast"
    if isinstance(op, Cast):
        return not np.can_cast(op.inputs[0].dtype, op.output.dtype)
    return is_arithmetic(op) or isinstance(op, Opaque)


def _place(op: Op) -> str:
    return f" at {op.origin}" if str(op.origin) else ""
