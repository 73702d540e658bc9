"""Checks at run time, whose first failure leaves the program as one more output."""

import ml_dtypes
import numpy as np

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Op, Tensor, is_float
from ipusim.ir.ops.numerics import FAULT, LOG2_SCALES
from ipusim.ir.program import Program
from ipusim.ir.transforms.carrying import carry_through
from ipusim.ir.transforms.rounding import is_arithmetic

FAULT_OUTPUT = "<first fault>"
_ADVICE = "Scale the values, compute that part in float32, or turn floating_point_checks off."


def add_checks(program: Program, *, floats: bool, scales: bool) -> tuple[str, ...]:
    """Add a last output, which is 0 or else the position, from 1, of a message returned here."""
    messages: list[str] = []

    def check(emitter: Emitter, op: Op, fault: Tensor) -> Tensor:
        if op.subgraphs:
            return op.outputs[0]
        if op.kind == "pow2_scale":
            if not scales:
                return fault
            messages.append(
                f"The FP8 log2_scale{_place(op)} is out of range. Keep it between "
                f"{LOG2_SCALES[0]} and {LOG2_SCALES[-1]}."
            )
            return emitter.op("check_scale", fault, *op.inputs, code=len(messages))
        if floats and (is_arithmetic(op) or op.kind == "opaque"):
            for result in filter(_is_float, op.outputs):
                fault = _check_floats(emitter, op, result, fault, messages)
        return fault

    fault = carry_through(program, lambda emitter: emitter.full(FAULT), check)
    if messages:
        program.main.outputs.append(fault)
        program.output_names.append(FAULT_OUTPUT)
    return tuple(messages)


def _check_floats(
    emitter: Emitter, op: Op, result: Tensor, fault: Tensor, messages: list[str]
) -> Tensor:
    name = op.attrs.get("of") or op.attrs.get("name") or op.kind
    what = f"Floating-point check: {name}{_place(op)}"
    code = len(messages) + 1
    if op.kind == "round_to":
        # Saturation hides an overflow from the result, so look at the value before it.
        checked, operands, limit = op.inputs[0], op.inputs[:1], _overflow_threshold(result.dtype)
        messages.append(f"{what} overflowed {result.dtype}. {_ADVICE}")
    else:
        checked, operands, limit = result, list(filter(_is_float, op.inputs)), np.inf
        messages.append(f"{what} overflowed or divided by zero. {_ADVICE}")
    messages.append(f"{what} gave NaN. Check its operands, or turn floating_point_checks off.")
    return emitter.op("check_floats", fault, checked, *operands, code=code, limit=limit)


def _overflow_threshold(dtype: np.dtype) -> float:
    """Half a step above the largest value."""
    if dtype.itemsize >= 4:
        return np.inf
    info = ml_dtypes.finfo(dtype)
    return float(info.max) + 2.0 ** (info.maxexp - 2 - info.nmant)


def _is_float(tensor: Tensor) -> bool:
    return is_float(tensor.dtype)


def _place(op: Op) -> str:
    return f" at {op.origin}" if str(op.origin) else ""
