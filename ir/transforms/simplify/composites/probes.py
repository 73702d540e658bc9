"""Runs ops on a few sample values, which show what function of one tensor they compute.

Spellings of one function give the same values, so this is the one form that they are brought to.
The samples stand for a row of any length, each for an equal share of it.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.ir.graph import Op, Shape, Tensor, Trait, is_float
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.ops.control import Call
from ipusim.ir.ops.elementwise import UFUNCS, Cast, IntegerPow
from ipusim.ir.ops.lookups import Gather
from ipusim.ir.ops.movement import Broadcast, Identity, Reshape

SAMPLES = np.array([-7.0, -3.3, -1.7, -0.9, -0.3, 0.2, 0.6, 1.1, 2.3, 4.1, 6.5, 7.9])
LABEL = 7  # the sample that a label picks

erf = np.vectorize(math.erf)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **UFUNCS,
    **{kind: getattr(np, kind) for kind in ("sign", "exp2", "expm1", "log1p", "sinh", "cosh")},
    **{kind: getattr(np, f"logical_{kind}") for kind in ("and", "or", "xor", "not")},
    "div": np.divide,
    "pow": np.power,
    "rsqrt": lambda x: x**-0.5,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": erf,
    "erfc": lambda x: 1 - erf(x),
    "is_finite": np.isfinite,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}

# The axes of a tensor as (length, whether a statistic is taken over them), with neighbours merged.
Runs = tuple[tuple[int, bool], ...]


class Other(enum.Enum):
    """An operand that does not depend on the probed tensor, by the part that it could play."""

    SCALAR = enum.auto()
    SCALE = enum.auto()  # smaller than the tensor, like a norm's parameters
    SHIFT = enum.auto()
    MASK = enum.auto()
    LABELS = enum.auto()


@dataclass(frozen=True, eq=False)
class Probe:
    """A tensor's value at each sample."""

    values: np.ndarray
    rows: Runs = ()  # how the probed tensor was grouped, if a statistic has been taken
    spread: Runs | None = None  # of a statistic: its own axes. None for what has the full size
    others: frozenset[Other] = frozenset()
    has_erf: bool = False


SOURCE = Probe(SAMPLES)
Operand = Probe | float | Other


class Prober:
    """Equal ops on equal probes give the same `Probe` object, so repeated layers cost little."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Probe | None] = {}

    def apply(self, op: Op, operands: Sequence[Operand], size: int) -> Probe | None:
        """The probe of an op's result, or None if no library op has such a step.

        `size` is that of the probed tensor.
        """
        if isinstance(op, Call):
            return self._call(op, operands, size)
        shapes = tuple(x.shape for x in (*op.inputs, op.output))
        key = (op.kind, tuple(op.attrs.values()), op.inputs[0].dtype, shapes, size, *operands)
        if key not in self._known:
            with np.errstate(all="ignore"):
                self._known[key] = _apply(op, operands, size)
        return self._known[key]

    def _call(self, op: Call, operands: Sequence[Operand], size: int) -> Probe | None:
        values: dict[Tensor, Any] = dict(zip(op.body.inputs, operands, strict=True))
        for inner in op.body.ops:
            given: list[Any] = [literal(x) if x.is_constant else values[x] for x in inner.inputs]
            if not can_probe(inner) or any(each is None for each in given):
                return None
            if any(isinstance(each, Probe) for each in given):
                values[inner.output] = self.apply(inner, given, size)
            else:
                others = [each for each in given if isinstance(each, Other)]
                values[inner.output] = others[0] if others else fold(inner, given)
        result = values.get(op.body.outputs[0])
        return result if isinstance(result, Probe) else None


def can_probe(op: Op) -> bool:
    if isinstance(op, Call):
        return op.derivative is not None and len(op.outputs) == 1
    return op.kind in _FUNCTIONS or isinstance(
        op, Cast | IntegerPow | Identity | Reshape | Broadcast | Reduction | Gather
    )


def literal(x: Tensor) -> float | None:
    is_real = x.dtype.kind in "biu" or is_float(x.dtype)
    return float(x.data.item()) if x.data is not None and x.size == 1 and is_real else None


def fold(op: Op, operands: Sequence[float]) -> float | None:
    """The value that fills a result, given the one that fills each operand."""
    with np.errstate(all="ignore"):
        value = operands[0] if op.has(Trait.VIEW) else _evaluate(op, map(np.float64, operands))
    return None if value is None else float(value)


def _evaluate(op: Op, operands: Iterable[Any]) -> Any:
    values = list(operands)
    if isinstance(op, Cast):
        is_exact = is_float(op.output.dtype) or op.inputs[0].dtype.kind in "biu"
        return values[0] if is_exact else None
    if isinstance(op, IntegerPow):
        return values[0] ** op.exponent
    function = _FUNCTIONS.get(op.kind)
    return None if function is None else np.asarray(function(*values), np.float64)


def _apply(op: Op, operands: Sequence[Operand], size: int) -> Probe | None:
    first = operands[0]
    if not 0 < op.output.size <= size:
        return None
    if op.has(Trait.ELEMENTWISE):
        return _elementwise(op, operands, size)
    if not isinstance(first, Probe):
        return None
    if isinstance(op, Broadcast):
        lengths = dict(zip(op.axes, op.inputs[0].shape, strict=True))
        aligned = tuple(lengths.get(axis, 1) for axis in range(op.output.rank))
        in_order = list(op.axes) == sorted(op.axes)
        return _stretched(first, aligned, op.output.shape, size) if in_order else None
    if isinstance(op, Reduction):
        return _reduced(op, first)
    if isinstance(op, Gather):
        if first.spread is not None and op.output.size == op.inputs[0].size:
            return first if Other.LABELS in first.others else None  # it drops an axis of one
        is_a_pick = first.spread is None and isinstance(operands[1], Other)
        is_a_pick = is_a_pick and set(op.slice_sizes) == {1} and op.output.size < size
        return _picked(first, first.values[LABEL], op.output.size) if is_a_pick else None
    return first


def _picked(probe: Probe, value: float, count: int) -> Probe:
    values, others = np.full_like(SAMPLES, value), probe.others | {Other.LABELS}
    return Probe(values, probe.rows, _merged([(count, False)]), others)


def _reduced(op: Reduction, probe: Probe) -> Probe | None:
    if probe.spread is not None or op.op not in ("add", "max"):
        return None
    if Other.LABELS in probe.others:
        return _picked(probe, probe.values.sum(), op.output.size) if op.op == "add" else None
    x = op.inputs[0]
    rows = _merged((length, axis in op.axes) for axis, length in enumerate(x.shape))
    if op.op == "max" and op.output.size == 1:  # any shift will do for a softmax
        rows = probe.rows
    elif op.output.size == x.size or probe.rows not in ((), rows):
        return None
    length = x.size // op.output.size
    value = probe.values.mean() * length if op.op == "add" else probe.values.max()
    spread = _merged([(op.output.size, False)])
    return dataclasses.replace(probe, values=np.full_like(SAMPLES, value), rows=rows, spread=spread)


def _elementwise(op: Op, operands: Sequence[Operand], size: int) -> Probe | None:
    given: list[Any] = [
        _stretched(each, x.shape, op.output.shape, size) if isinstance(each, Probe) else each
        for each, x in zip(operands, op.inputs, strict=True)
    ]
    probes = [each for each in given if isinstance(each, Probe)]
    rows = {probe.rows for probe in probes} - {()}
    if any(each is None for each in given) or len(rows) > 1:
        return None
    used = frozenset().union(*(probe.others for probe in probes))
    for position, each in enumerate(given):
        if isinstance(each, Other):
            part = _part_played(op, position, each, given, size)
            if part is None or not (rows or part in (Other.LABELS, Other.MASK)):
                return None
            if part in used and part in (Other.SCALE, Other.SHIFT):
                return None
            used, given[position] = used | {part}, _stand_in(op, part, given)
    values = _evaluate(op, (np.asarray(getattr(each, "values", each)) for each in given))
    has_erf = op.kind in ("erf", "erfc") or any(probe.has_erf for probe in probes)
    shaped = max(probes, key=lambda probe: len(probe.spread or ()))
    if values is None:
        return None
    return Probe(values, next(iter(rows), ()), shaped.spread, used - {Other.SCALAR}, has_erf)


def _part_played(op: Op, position: int, other: Other, given: list[Any], size: int) -> Other | None:
    """What an unrelated operand is to this op, given the most that its size allows it to be."""
    if op.kind == "select":
        is_filter = position == 0 and len(given) == 3 and float in map(type, given[1:])
        return (Other.LABELS if other is Other.LABELS else Other.MASK) if is_filter else None
    if other in (Other.LABELS, Other.MASK):
        return Other.LABELS if op.kind == "mul" and op.output.size == size else None
    if op.kind in ("add", "sub"):
        return other if other is Other.SCALAR else Other.SHIFT
    return other if op.kind == "mul" else None


def _stand_in(op: Op, part: Other, given: list[Any]) -> Any:
    """The values at which an unrelated operand changes nothing, or picks one sample."""
    passes = np.arange(len(SAMPLES)) == LABEL if part is Other.LABELS else np.True_
    if op.kind == "select":
        return (passes == isinstance(given[2], Probe)) * 1.0
    return passes * float(op.kind == "mul")


def _stretched(probe: Probe, old: Shape, new: Shape, size: int) -> Probe | None:
    """A probe after a broadcast, which has to bring each statistic back to its own row."""
    if math.prod(old) == math.prod(new):
        return probe
    if probe.spread is None:
        return None
    pending, runs = list(reversed(probe.spread)), []
    for have, want in zip(old or (1,) * len(new), new, strict=True):
        runs.append((want // have, True))
        while have > 1:
            length, is_reduced = pending.pop()
            if (part := math.gcd(length, have)) == 1:
                return None
            runs.append((part, is_reduced))
            have //= part
            pending += [(length // part, is_reduced)] if length > part else []
    if math.prod(new) < size:
        return dataclasses.replace(probe, spread=_merged(runs))
    fits = _merged(runs) == probe.rows or math.prod(old) == 1
    return dataclasses.replace(probe, spread=None) if fits else None


def _merged(axes: Iterable[tuple[int, bool]]) -> Runs:
    runs: list[tuple[int, bool]] = []
    for length, is_reduced in axes:
        if runs and runs[-1][1] == is_reduced:
            length *= runs.pop()[0]
        runs += [(length, is_reduced)] if length > 1 else []
    return tuple(runs)
