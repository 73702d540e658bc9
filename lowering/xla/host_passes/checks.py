"""Checks at run time, whose first failure leaves the program as one more output."""

import itertools

import numpy as np

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Op, Tensor, is_float
from ipusim.ir.ops import Family, family
from ipusim.ir.ops.numerics import FAULT, LOG2_SCALES, overflow_threshold
from ipusim.ir.program import Program
from ipusim.lowering.xla.host_passes.carrying import carry_through
from ipusim.lowering.xla.host_passes.rounding import is_arithmetic

FAULT_OUTPUT = "<first fault>"


def add_checks(program: Program, *, floats: bool, scales: bool) -> tuple[str, ...]:
    """Add a last output, which is 0 or else the position, from 1, of a message returned here."""
    checker = _Checker(program, floats, scales)
    fault = carry_through(program, lambda emitter: emitter.full(FAULT), checker.advance)
    if checker.messages:
        program.main.outputs.append(fault)
        program.output_names.append(FAULT_OUTPUT)
    return tuple(checker.messages)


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
            if op.kind == "round_to" and op.attrs["of"] != "cast"
        }

    def advance(self, emitter: Emitter, op: Op, fault: Tensor) -> Tensor:
        if op.subgraphs:
            return op.outputs[0]
        if op.kind == "pow2_scale":
            if self._scales:
                self._check_scale(emitter, op)
        elif self._floats and _may_fault(op):
            for result in filter(_is_float, op.outputs):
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
        name = op.attrs.get("of") or op.attrs.get("name") or op.kind
        what = f"Floating-point check: {name}{_place(op)}"
        self.messages += [
            f"{what} overflowed {dtype} or divided by zero. Scale the values, use a wider type, "
            "or turn floating_point_checks off.",
            f"{what} gave NaN. Check its operands, or turn floating_point_checks off.",
        ]
        check = emitter.op(
            "check_floats",
            op.inputs[0] if op.kind == "round_to" else result,
            *filter(_is_float, op.inputs),
            code=len(self.messages) - 1,
            limit=overflow_threshold(dtype),
            elementwise=family(op.kind) is Family.ELEMENTWISE,
        )
        self._pending.append(check)


def _may_fault(op: Op) -> bool:
    if op.kind == "round_to":
        return op.attrs["of"] == "cast"
    if op.kind == "cast":
        return not np.can_cast(op.inputs[0].dtype, op.output.dtype)
    return is_arithmetic(op) or op.kind == "opaque"


def _is_float(tensor: Tensor) -> bool:
    return is_float(tensor.dtype)


def _place(op: Op) -> str:
    return f" at {op.origin}" if str(op.origin) else ""
