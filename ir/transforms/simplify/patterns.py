"""Small rewrites of one op, given the ops that make its operands. Each can be switched off."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, constant
from ipusim.ir.ops import elementwise
from ipusim.ir.ops.compute import Matmul
from ipusim.ir.ops.elementwise import Unary
from ipusim.ir.ops.movement import Broadcast, Reshape, Slice, Transpose
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

LEVELS = ("none", "minimal", "default", "all")
_MAX_ROUNDS = 8  # a round offers every op once; patterns that undo each other stop here


class Producers(dict[Tensor, Op]):
    """The op that makes each tensor so far, and an upper bound on how often it is read."""

    def __init__(self, graph: Graph) -> None:
        self.uses = graph.reads()


Match = Callable[[Emitter, Any, Producers], Tensor | None]  # given an op of the pattern's kinds
Source = TypeVar("Source", bound=Op)


@dataclass(frozen=True)
class Pattern:
    level: str  # the lowest level that has it
    kinds: tuple[str, ...]
    match: Match


PATTERNS: dict[str, Pattern] = {}


def pattern(level: str, *kinds: str) -> Callable[[Match], Match]:
    def register(match: Match) -> Match:
        PATTERNS[match.__name__] = Pattern(level, kinds, match)
        return match

    return register


def patterns_at(level: str, switches: Mapping[str, bool]) -> tuple[str, ...]:
    included = LEVELS[: LEVELS.index(level) + 1]
    return tuple(name for name, p in PATTERNS.items() if switches.get(name, p.level in included))


@dataclass(frozen=True)
class ApplyPatterns(Pass):
    names: tuple[str, ...]

    follows = ("Autodiff",)

    def run(self, program: Program) -> None:
        by_kind: dict[str, list[str]] = {}
        for name in self.names:
            for kind in PATTERNS[name].kinds:
                by_kind.setdefault(kind, []).append(name)
        for graph in program.graphs():
            for _ in range(_MAX_ROUNDS):
                if not _round(graph, by_kind):
                    break


def _round(graph: Graph, by_kind: Mapping[str, list[str]]) -> bool:
    producers = Producers(graph)

    def offer(e: Emitter, op: Op) -> list[Tensor] | None:
        start = len(graph.ops)
        for name in by_kind.get(op.kind, ()):
            if name in op.settings.excluded_patterns:
                continue
            if (result := PATTERNS[name].match(e, op, producers)) is not None:
                producers.update((t, new) for new in graph.ops[start:] for t in new.outputs)
                producers.uses.update(x for new in graph.ops[start:] for x in new.inputs)
                producers.uses[result] += producers.uses[op.output]
                return [result]
        for tensor in op.outputs:
            producers[tensor] = op
        return None

    return rewrite(graph, offer)


def _source(op: Op, producers: Producers, kind: type[Source]) -> Source | None:
    """The op that makes the first operand, if it is of `kind`."""
    source = producers.get(op.inputs[0])
    return source if isinstance(source, kind) else None


def _scalar(tensor: Tensor, producers: Producers) -> Tensor | None:
    """The scalar that every element of a tensor is a copy of."""
    source = producers.get(tensor)
    if isinstance(source, Broadcast):
        tensor = source.inputs[0]
    return None if tensor.shape else tensor


def _is_all(tensor: Tensor, value: float, producers: Producers) -> bool:
    scalar = _scalar(tensor, producers)
    return scalar is not None and scalar.is_constant and bool(scalar.data == value)


@pattern("minimal", "identity", "reshape", "cast", "slice", "concat", "broadcast", "transpose")
def remove_identities(e: Emitter, op: Op, producers: Producers) -> Tensor | None:
    order = op.attrs.get("permutation", op.attrs.get("axes", ()))
    unchanged = op.inputs[0].spec == op.output.spec and list(order) == sorted(order)
    return op.inputs[0] if unchanged else None


@pattern("minimal", "reshape", "broadcast")
def merge_reshapes(e: Emitter, op: Op, producers: Producers) -> Tensor | None:
    x = op.inputs[0]
    if isinstance(op, Broadcast):
        only_adds_axes = x.size == op.output.size and list(op.axes) == sorted(op.axes)
        return e.reshape(x, op.output.shape) if only_adds_axes and x.shape and x.size else None
    source = _source(op, producers, Reshape)
    return e.reshape(source.inputs[0], op.output.shape) if source else None


@pattern("minimal", "transpose")
def merge_transposes(e: Emitter, op: Transpose, producers: Producers) -> Tensor | None:
    if not (source := _source(op, producers, Transpose)):
        return None
    order = tuple(source.permutation[axis] for axis in op.permutation)
    return e.op("transpose", source.inputs[0], permutation=order)


@pattern("default", "transpose")
def transpose_matmul(e: Emitter, op: Transpose, producers: Producers) -> Tensor | None:
    """(a @ b).T is b.T @ a.T, which needs no transpose. Every weight gradient has this form."""
    source = _source(op, producers, Matmul)
    if not source or producers.uses[source.output] > 1:
        return None
    contract, batch = source.contract, source.batch
    first, middle = len(batch[0]), source.inputs[0].rank - len(contract[0])
    swapped = (*range(first), *range(middle, op.output.rank), *range(first, middle))
    precision = source.precision
    is_symmetric = not isinstance(precision, tuple) or precision == precision[::-1]
    if op.permutation != swapped or not is_symmetric:
        return None
    with e.like(source):
        attrs = {**source.attrs, "contract": contract[::-1], "batch": batch[::-1]}
        return e.op("matmul", *source.inputs[::-1], **attrs)


@pattern("default", "broadcast", "reshape", "transpose", "slice")
def merge_broadcasts(e: Emitter, op: Op, producers: Producers) -> Tensor | None:
    source = _source(op, producers, Broadcast)
    if not source or (not isinstance(op, Broadcast) and source.inputs[0].shape):
        return None
    axes = tuple(op.axes[axis] for axis in source.axes) if isinstance(op, Broadcast) else ()
    return e.op("broadcast", source.inputs[0], shape=op.output.shape, axes=axes)


@pattern("default", "slice")
def merge_slices(e: Emitter, op: Slice, producers: Producers) -> Tensor | None:
    source = _source(op, producers, Slice)
    if not source or set(source.steps) != {1}:
        return None
    starts, stops = (tuple(map(int.__add__, ends, source.starts)) for ends in (op.starts, op.stops))
    return e.op("slice", source.inputs[0], starts=starts, stops=stops, steps=op.steps)


@pattern("default", *elementwise.BINARY, *elementwise.COMPARISONS, "pow")
def scalar_operands(e: Emitter, op: Op, producers: Producers) -> Tensor | None:
    """Read a scalar itself, not its broadcast."""
    for position, x in enumerate(op.inputs):
        other = op.inputs[1 - position]
        if x.shape and other.shape == op.output.shape and (scalar := _scalar(x, producers)):
            return e.op(op.kind, *((scalar, other) if position == 0 else (other, scalar)))
    return None


@pattern("default", "add", "sub", "mul", "div")
def neutral_operands(e: Emitter, op: Op, producers: Producers) -> Tensor | None:
    """x + 0, x - 0, x * 1 and x / 1 are x."""
    neutral = 0 if op.kind in ("add", "sub") else 1
    orders = [op.inputs, op.inputs[::-1]] if op.kind in ("add", "mul") else [op.inputs]
    for x, other in orders:
        if x.shape == op.output.shape and _is_all(other, neutral, producers):
            return x
    return None


@pattern("default", "neg")
def double_negation(e: Emitter, op: Op, producers: Producers) -> Tensor | None:
    source = _source(op, producers, Unary)
    return source.inputs[0] if source and source.kind == "neg" else None


@pattern("all", "div")
def divide_by_multiplying(e: Emitter, op: Op, producers: Producers) -> Tensor | None:
    """x / c is x * (1 / c): a third of the cycles, but it may round differently."""
    x, divisor = op.inputs
    if not divisor.is_constant or divisor.dtype.kind != "f":
        return None
    with np.errstate(all="ignore"):
        reciprocal = np.reciprocal(np.asarray(divisor.data))
    normal = np.isfinite(reciprocal) & (np.abs(reciprocal) >= np.finfo(divisor.dtype).tiny)
    return e.op("mul", x, constant(reciprocal)) if normal.all() else None
