"""Turns views and in-place writes into plain values.

A tensor that is neither a view nor the result of a write is a base: it owns storage. Each read
is given the value that the storage has at that point of the graph's order, and a graph's results
are read at its end. A variable that was written ends up in `Graph.updates`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.ir.dependencies import predecessors, successors
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Kind, Op, Spec, Tensor, constant
from ipusim.ir.ops.aliases import Block, View
from ipusim.ir.ops.movement import Concat, Reshape, Reverse, Slice, Transpose
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program


@dataclass(frozen=True)
class ResolveAliases(Pass):
    """Without `check_order`, a write and a use that have no order run as they were added."""

    check_order: bool = True

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(isinstance(op, View | Block) for op in graph.ops):
                storage = _Storage(graph)
                if self.check_order:
                    _require_ordered_writes(graph, storage)
                _Values(graph, storage).resolve()


def written_inputs(graph: Graph) -> set[int]:
    """The positions of the inputs that a graph overwrites, in whole or in part."""
    storage = _Storage(graph)
    written = {base for _, target in storage.writes for base in storage.bases(target)}
    return {position for position, x in enumerate(graph.inputs) if x in written}


class _Storage:
    """Which tensors of a graph share storage."""

    def __init__(self, graph: Graph) -> None:
        self.writes: list[tuple[Block, Tensor]] = []
        self.views: dict[Tensor, tuple[View, list[Tensor]]] = {}  # the op and its operands
        self._overwritten: dict[Tensor, Tensor] = {}
        self._bases: dict[Tensor, tuple[Tensor, ...]] = {}
        for op in graph.ops:
            if isinstance(op, View):
                self.views[op.output] = op, [self.handle(x) for x in op.inputs]
                bases = (base for x in op.inputs for base in self.bases(x))
                self._bases[op.output] = tuple(dict.fromkeys(bases))
            elif isinstance(op, Block):
                for result, operand in op.writes:
                    target = self._overwritten[op.outputs[result]] = self.handle(op.inputs[operand])
                    self.writes.append((op, target))

    def handle(self, x: Tensor) -> Tensor:
        """The base or view that `x` is another name for."""
        return self._overwritten.get(x, x)

    def bases(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.handle(x)
        return self._bases.get(x, (x,))

    def path(self, x: Tensor, is_known: Callable[[Tensor], bool]) -> Iterator[Tensor]:
        """The views that lead to `x`, first to last. The caller makes each one known."""
        stack = [x]
        while stack:
            view = stack[-1]
            if view not in self.views or is_known(view):
                stack.pop()
            elif missing := [v for v in self.views[view][1] if v in self.views and not is_known(v)]:
                stack += missing
            else:
                yield view

    def overlap(self, first: Tensor, second: Tensor) -> bool:
        """Whether two tensors have an element in common."""
        first, second = self.handle(first), self.handle(second)
        if first in self.bases(second) or second in self.bases(first):
            return True
        addresses, end = {}, 0
        for base in dict.fromkeys(self.bases(first) + self.bases(second)):
            addresses[base] = np.arange(end, end + base.size).reshape(base.shape)
            end += base.size
        for x in (first, second):
            for view in self.path(x, addresses.__contains__):
                op, operands = self.views[view]
                addresses[view] = _select(op.body, [addresses[v] for v in operands])
        return bool(np.isin(addresses[first], addresses[second]).any())


def _select(view: Graph, operands: Sequence[np.ndarray]) -> np.ndarray:
    arrays: dict[Tensor, Any] = dict(zip(view.inputs, operands, strict=True))
    for op in view.ops:
        arrays[op.output] = op.fold(*(arrays[x] for x in op.inputs))
    return arrays[view.outputs[0]]


def _require_ordered_writes(graph: Graph, storage: _Storage) -> None:
    """Sets of writes are integers here, with one bit for each."""
    if not storage.writes:
        return
    own = dict.fromkeys(graph.ops, 0)
    to_base: dict[Tensor, int] = {}
    for bit, (writer, target) in enumerate(storage.writes):
        own[writer] |= 1 << bit
        for base in storage.bases(target) if writer.check_order else ():
            to_base[base] = to_base.get(base, 0) | 1 << bit

    def reached(order: Sequence[Op], neighbours: dict[Op, list[Op]]) -> dict[Op, int]:
        found = own.copy()
        for op in order:
            for neighbour in neighbours[op]:
                found[op] |= found[neighbour]
        return found

    before = predecessors(graph)
    earlier, later = reached(graph.ops, before), reached(graph.ops[::-1], successors(before))
    uses = ((op, x) for op in graph.ops if not isinstance(op, View) for x in op.inputs)
    for op, x in uses:
        for base in storage.bases(x):
            unordered = to_base.get(base, 0) & ~(earlier[op] | later[op])
            while unordered:
                bit = unordered.bit_length() - 1
                unordered ^= 1 << bit
                writer, target = storage.writes[bit]
                if storage.overlap(x, target):
                    raise GraphError(
                        f"In-place ambiguity in graph {graph.name}: {_describe(writer)} overwrites "
                        f"{base}, {_describe(op)} uses it too, and nothing says which runs first. "
                        "Order the two (Builder.order, or in_sequence in PopXL), or use the "
                        "result of the write."
                    )


def _describe(op: Op) -> str:
    name = op.body.name if isinstance(op, Block) else op.kind
    return f"{name} at {op.origin}" if str(op.origin) else name


class _Values:
    """Walks a graph in order, knowing what each base and view holds."""

    def __init__(self, graph: Graph, storage: _Storage) -> None:
        self._graph, self._storage = graph, storage
        self._emitter = Emitter(graph)
        self._operands = {op: list(op.inputs) for op in graph.ops}
        self._held: dict[Tensor, Tensor] = {}  # by base
        self._seen: dict[Tensor, tuple[Tensor, list[Tensor]]] = {}  # a view, and its bases then

    def resolve(self) -> None:
        graph = self._graph
        outputs, updates = list(graph.outputs), dict(graph.updates)
        rewrite(graph, self._replace)
        graph.outputs = [self._read(x) for x in outputs]
        written = {x: x for x in graph.inputs if x.kind is Kind.VARIABLE and x in self._held}
        graph.updates = {x: self._read(new) for x, new in {**written, **updates}.items()}

    def _replace(self, e: Emitter, op: Op) -> list[Tensor] | None:
        if isinstance(op, View):
            return [self._read(op.output)]
        operands = self._operands[op]
        op.inputs = [self._read(x) for x in operands]
        if not isinstance(op, Block):
            return None
        results = e.inline(op.body, op.inputs)
        self._held.update(zip(op.outputs, results, strict=True))
        for result, operand in op.writes:
            self._write(e, self._storage.handle(operands[operand]), results[result])
        return results

    def _read(self, x: Tensor) -> Tensor:
        storage = self._storage
        x = storage.handle(x)
        for view in storage.path(x, self._is_current):
            op, operands = storage.views[view]
            with self._emitter.like(op):
                (value,) = self._emitter.inline(op.body, [*map(self._last, operands)])
            self._seen[view] = value, [*map(self._last, storage.bases(view))]
        return self._last(x)

    def _last(self, x: Tensor) -> Tensor:
        return self._seen[x][0] if x in self._seen else self._held.get(x, x)

    def _is_current(self, view: Tensor) -> bool:
        bases = self._storage.bases(view)
        return view in self._seen and self._seen[view][1] == [*map(self._last, bases)]

    def _write(self, e: Emitter, target: Tensor, value: Tensor) -> None:
        pending = [(target, value)]
        while pending:
            target, value = pending.pop()
            if target not in self._storage.views:
                self._held[target] = value
                continue
            op, operands = self._storage.views[target]
            body = op.body
            values = dict(zip(body.inputs, map(self._read, operands), strict=True))
            e.copy_ops(body.ops, values)
            values[body.outputs[0]] = value
            for step in reversed(body.ops):
                old = [values[x] for x in step.inputs]
                values.update(
                    zip(step.inputs, _undo(e, step, old, values[step.output]), strict=True)
                )
            pending += zip(operands, (values[x] for x in body.inputs), strict=True)


def _undo(e: Emitter, view: Op, old: list[Tensor], new: Tensor) -> list[Tensor]:
    """What the operands of a view hold once `new` has been written through it."""
    if isinstance(view, Reshape):
        return [e.reshape(new, old[0].shape)]
    if isinstance(view, Transpose):
        return [e.op("transpose", new, permutation=view.inverse)]
    if isinstance(view, Reverse):
        return [e.op("reverse", new, axes=view.axes)]
    if isinstance(view, Concat):
        ends = np.cumsum([0, *(x.shape[view.axis] for x in old)]).tolist()
        return [e.slice_axis(new, view.axis, ends[i], ends[i + 1]) for i in range(len(old))]
    if isinstance(view, Slice):
        return [_patched(e, old[0], new, view.starts, view.steps)]
    return [new]


def _patched(
    e: Emitter, whole: Tensor, part: Tensor, starts: Sequence[int], steps: Sequence[int]
) -> Tensor:
    if not part.size:
        return whole
    if set(steps) <= {1}:
        return e.op("dynamic_update", whole, part, *(constant(n, np.int32) for n in starts))
    padding = tuple(
        (start, size - start - (count - 1) * step - 1, step - 1)
        for start, step, count, size in zip(starts, steps, part.shape, whole.shape, strict=True)
    )

    def spread(x: Tensor) -> Tensor:
        return e.op("pad", x, constant(0, x.dtype), padding=padding)

    mask = e.full(Spec(part.shape, np.dtype(bool)), True)
    return e.op("select", spread(mask), whole, spread(part))
