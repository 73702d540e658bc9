"""Elementwise ops, which run where their first well-spread operand already is."""

from collections import Counter

import numpy as np

from ipusim.ir.graph import Op, Tensor, is_float
from ipusim.ir.ops.elementwise import BINARY, COMPARISONS, UNARY, IntegerPow
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Layout, ceil_div, linear_layout, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices, OpPlan, PerTile
from ipusim.lowering.tiles.phases import compute_phase, exchange_phase
from ipusim.lowering.tiles.rearrange import plan_fetch
from ipusim.lowering.tiles.rules.registry import Layouts, planner
from ipusim.lowering.tiles.targets import Target

# A worker's loop, as (cycles, elements), for float, half and integer operands.
Rates = tuple[tuple[int, int], tuple[int, int], tuple[int, int]]
_SOURCED: dict[str, Rates] = {
    "add": ((3, 2), (3, 4), (7, 1)),
    "div": ((10, 2), (21, 4), (277, 1)),
    "max": ((3, 2), (4, 4), (7, 1)),
    "eq": ((14, 4), (9, 4), (22, 4)),
    "pow": ((312, 1), (325, 1), (32, 1)),
    "neg": ((2, 2), (2, 4), (7, 1)),
    "exp": ((6, 2), (4, 4), (7, 1)),
    "log": ((12, 2), (4, 4), (7, 1)),
    "logistic": ((12, 2), (6, 4), (7, 1)),
    "sqrt": ((10, 2), (23, 4), (114, 1)),
    "rsqrt": ((8, 2), (19, 4), (114, 1)),
    "erf": ((41, 1), (13, 1), (41, 1)),
    "sin": ((2304, 1), (25, 1), (25, 1)),
    "reciprocal": ((6, 2), (15, 4), (277, 1)),
    # An add, a subtraction or a product whose one operand is a scalar, a row or a column.
    "broadcast_add": ((2, 2), (2, 4), (7, 1)),
    "broadcast_add_in_place": ((1, 2), (1, 4), (7, 1)),
}
_GUESSED: dict[str, Rates] = {
    "select": ((5, 2), (6, 4), (5, 2)),
    "cast": ((2, 2), (2, 4), (3, 1)),
    "and": ((3, 2), (3, 4), (3, 2)),
}
# Ops that have no figure of their own, by the op whose figure they take.
_ALIKE = {
    "add": ("sub", "mul", "integer_pow"),
    "div": ("rem",),
    "max": ("min", "clamp", "sign", "floor", "ceil", "round"),
    "eq": (*COMPARISONS, "is_finite"),
    "pow": ("cbrt", "atan2", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
    "neg": ("square", "abs"),
    "exp": ("exp2", "expm1", "pow2_scale"),
    "log": ("tanh", "log1p"),
    "erf": ("erfc", "erf_inv", "sinh", "cosh"),
    "sin": ("cos", "tan"),
    "and": ("or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
}
_RATES = _SOURCED | _GUESSED
_RATES |= {kind: _RATES[like] for like, kinds in _ALIKE.items() for kind in kinds}
_CODE = ("code_bytes", "vertex_state_bytes", "exchange_code_bytes")
_OWN_RATES = ("reciprocal", "broadcast_add", "broadcast_add_in_place")
_KINDS = {*UNARY, *BINARY, *_RATES} - {*_OWN_RATES}
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}
_LARGEST_MULTIPLIED_POWER = 64


def plan_elementwise(kind: str, dtype: np.dtype, layout: Layout, target: Target) -> OpPlan:
    """One vertex on each tile of the layout, over elements that are contiguous."""
    rates = _RATES.get(kind, _RATES["erf"])
    if dtype.kind == "b":
        cycles, width = 3, 8
    elif is_float(dtype) or dtype.kind == "c":
        cycles, width = rates[stored_itemsize(dtype) <= 2]
    else:
        cycles, width = rates[2]
    if dtype.kind == "c":
        cycles *= 4
    loop = cycles * ceil_div(ceil_div(layout.max_elements, target.workers), width)
    if kind in UNARY or kind == "cast":
        total = 20 + target.workers * (loop + (33 if kind == "exp" else 17))
    else:
        total = 11 + target.workers * (loop + (29 if dtype == np.float32 else 26))
    return compute_phase(f"{kind}_{dtype.name}", total, layout.tiles_used, target)


@planner(*_KINDS)
def _elementwise(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    output = op.output
    home = _home(op, layouts, target)
    wishes: list[Layout | None] = []
    fetched: PerTile = 0
    plan = OpPlan()
    for tensor, layout in zip(op.inputs, layouts, strict=True):
        beside = home.with_itemsize(stored_itemsize(tensor.dtype))
        if tensor.size == output.size and not (layout and layout.view_of):
            wishes.append(beside)
        else:
            wishes.append(None)
            fetch = _fetch(tensor, layout, beside, target)
            plan, fetched = plan.then(fetch), fetched + fetch.temporary_bytes
    dtype = op.inputs[-1 if op.kind == "select" else 0].dtype
    sizes = {stored_itemsize(dtype), stored_itemsize(output.dtype)}
    if op.kind == "cast" and is_float(dtype) and is_float(output.dtype) and sizes == {4}:
        return OpPlan(output_layouts=(layouts[0] or home,), is_view=True)  # both are float32 there
    if op.kind == "cast" and not (is_float(dtype) and is_float(output.dtype)):
        dtype = np.dtype(np.int32)
    is_whole = [wish is not None for wish in wishes]
    if op.kind == "div" and is_float(dtype) and not is_whole[1] and not choices.as_written:
        # The library multiplies by the reciprocal of a divisor that it broadcasts.
        if not op.inputs[1].is_constant:
            count = (layouts[1] and layouts[1].view_of) or op.inputs[1].size
            divisors = linear_layout((count,), dtype, target)
            plan = plan_elementwise("reciprocal", dtype, divisors, target).then(plan)
        kinds = [_cheapest("mul", op, is_whole)]
    else:
        kinds = [_cheapest(kind, op, is_whole) for kind in _passes(op, choices)]
    for kind, count in Counter(kinds).items():
        plan = plan.then(plan_elementwise(kind, dtype, home, target).repeated(count))
    return plan.replace(
        **{name: ceil_div(getattr(plan, name), constants.FUSED_ELEMENTWISE_OPS) for name in _CODE},
        temporary_bytes=fetched,
        input_layouts=tuple(wishes),
        output_layouts=(home.with_itemsize(stored_itemsize(output.dtype)),),
        flops=output.size if is_float(dtype) and op.kind not in ("select", "cast") else 0,
    )


def _home(op: Op, layouts: Layouts, target: Target) -> Layout:
    """The layout in which the op runs."""
    whole = [layout for layout in layouts if layout and layout.size == op.output.size]
    candidates = [layout for layout in whole if not layout.view_of] or whole
    if not candidates:
        return linear_layout(op.output.shape, op.output.dtype, target)
    lightest = min(layout.max_elements for layout in candidates)
    return next(layout for layout in candidates if layout.max_elements <= 2 * lightest).stored()


def _fetch(tensor: Tensor, layout: Layout | None, beside: Layout, target: Target) -> OpPlan:
    """Bring each tile its part of an operand that is broadcast or sliced."""
    if tensor.size == 1 and not tensor.is_constant and beside.tiles_used > 1:
        return exchange_phase(beside.itemsize, beside.tiles_used, target)
    return plan_fetch((layout and layout.view_of) or tensor.size, beside, target)


def constant_exponent(op: Op) -> float | None:
    if isinstance(op, IntegerPow):
        return op.exponent
    data = op.inputs[1].data if op.kind == "pow" and op.inputs[1].is_constant else None
    is_real = data is not None and data.size == 1 and data.dtype.kind != "c"
    return float(data.item()) if data is not None and is_real else None


def divides_by_shifting(op: Op) -> bool:
    data = op.inputs[1].data if op.kind in ("div", "rem") and op.inputs[1].is_constant else None
    is_integer = data is not None and data.size == 1 and data.dtype.kind in "iu"
    return data is not None and is_integer and data.item() > 0 and int(data.item()).bit_count() == 1


def _passes(op: Op, choices: Choices) -> list[str]:
    """The kinds of op that are run for this one."""
    exponent = constant_exponent(op)
    if not choices.as_written and divides_by_shifting(op):
        return ["and"] * (1 if op.output.dtype.kind == "u" else 3)  # a sign takes a correction
    is_exponential = op.kind == "pow" and op.inputs[0].is_constant and op.inputs[0].size == 1
    if is_exponential and is_float(op.output.dtype) and not choices.as_written:
        return ["exp"]
    if op.kind == "select":
        return ["select"] * max(1, len(op.inputs) - 2)
    if op.kind == "div" and op.inputs[0].size == 1 and is_float(op.output.dtype):
        return ["div" if choices.as_written else "reciprocal"]
    if exponent is None or (choices.as_written and op.kind == "pow"):
        return [op.kind]
    if exponent in _ROOTS:
        return [_ROOTS[exponent]]
    if (not abs(exponent) <= _LARGEST_MULTIPLIED_POWER and op.kind == "pow") or 2 * exponent % 1:
        return ["pow"]
    whole = int(abs(exponent))
    kinds = ["square"] * (whole.bit_length() - 1) + ["mul"] * (whole.bit_count() - 1)
    kinds += ["sqrt", "mul"] if exponent % 1 else []
    return kinds + ["reciprocal"] * (exponent < 0) or ["square"]


def _cheapest(kind: str, op: Op, is_whole: list[bool]) -> str:
    if kind not in ("add", "sub", "mul") or op.kind == "pow" or is_whole.count(True) != 1:
        return kind
    if len(is_whole) != 2:
        return kind
    return "broadcast_add_in_place" if op.in_place else "broadcast_add"
