"""Lets ops write their results over operands that nothing will read again."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ipusim.ir.dependencies import predecessors
from ipusim.ir.graph import Graph, Kind, Op, Tensor
from ipusim.ir.ops.control import Call, Control
from ipusim.ir.ops.exchange import HostStore
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.views import is_view, view_bases


@dataclass(frozen=True)
class InPlace(Pass):
    """Sets `Op.in_place`.

    An op with a positive `in_place_priority` is moved behind the other readers of its operand if
    it can be, the highest priority first. One with a negative priority overwrites nothing.
    """

    follows = ("Schedule", "Outline")  # the order decides which reader of a buffer is its last

    def run(self, program: Program) -> None:
        given: dict[Graph, _Rights] = {}
        for graph in reversed(program.graphs()):
            buffers = _Buffers(graph, given.get(graph) or _of_main(graph))
            _honour_priorities(graph, buffers)
            buffers.assign()
            for op in (op for op in graph.ops if isinstance(op, Control)):
                for callee in op.subgraphs:
                    rights = buffers.granted(op, callee)
                    given[callee] = rights.shared_with(given.get(callee, rights))


class _Rights(NamedTuple):
    """What a graph may do with its inputs."""

    owned: set[Tensor]  # any op may overwrite these
    successors: dict[Tensor, Tensor]  # a result, and the input that it is the next value of

    def shared_with(self, other: "_Rights") -> "_Rights":
        successors = self.successors.items() & other.successors.items()
        return _Rights(self.owned & other.owned, dict(successors))


def _of_main(graph: Graph) -> _Rights:
    streams = {x for x in graph.inputs if x.kind is Kind.STREAM}
    return _Rights(streams, {new: variable for variable, new in graph.updates.items()})


class _Buffers:
    """Which buffers of a graph may be overwritten, and by whom."""

    def __init__(self, graph: Graph, rights: _Rights) -> None:
        self.graph = graph
        self._bases = view_bases(graph)
        self._successors = rights.successors
        self._partial: set[Tensor] = set()  # views that repeat or skip elements of their buffer
        self._owned = set(rights.owned)
        self._last: dict[Tensor, Op] = {}  # the last reader of each buffer
        self.readers: dict[Tensor, list[Op]] = {}
        anchored = list(graph.results)
        for op in graph.ops:
            if is_view(op):
                if op.inputs[0] in self._partial or op.output.size != op.inputs[0].size:
                    self._partial.add(op.output)
                continue
            self._owned.update(op.outputs)
            for base in dict.fromkeys(map(self.base, op.inputs)):
                self.readers.setdefault(base, []).append(op)
            if isinstance(op, HostStore):
                anchored += op.inputs
        self._anchored = set(map(self.base, anchored))

    def base(self, tensor: Tensor) -> Tensor:
        return self._bases.get(tensor, tensor)

    def candidates(self, op: Op) -> list[tuple[int, int]]:
        """The pairs that are safe if `op` is the last to read the operand, the best first."""
        pairs = op.overwritable() if op.settings.in_place_priority >= 0 else []
        bases = [self.base(tensor) for tensor in op.inputs] if pairs else []
        uses = Counter(bases)
        found = []
        for result, operand in pairs:
            base = bases[operand]
            # A variable gives way only to its own next value.
            is_free = base in self._owned or self._successors.get(op.outputs[result]) is base
            is_shared = uses[base] > 1 or base in self._anchored
            if is_free and not is_shared and op.inputs[operand] not in self._partial:
                found.append((result, operand))
        return sorted(
            found, key=lambda p: self._successors.get(op.outputs[p[0]]) is not bases[p[1]]
        )

    def granted(self, op: Control, callee: Graph) -> _Rights:
        """A body has what it carries, and a called graph also what its caller has done with."""
        pairs = op.carries(callee) if callee in op.bodies else []
        rights = _Rights({old for old, _ in pairs}, {new: old for old, new in pairs})
        if isinstance(op, Call):
            uses = Counter(map(self.base, op.inputs))
            spent = {
                base: inner
                for inner, x in zip(callee.inputs, op.inputs, strict=True)
                if self._last[base := self.base(x)] is op and uses[base] == 1
                if base not in self._anchored and x not in self._partial
            }
            rights.owned.update(inner for base, inner in spent.items() if base in self._owned)
            for inner, y in zip(callee.outputs, op.outputs, strict=True):
                if (old := self._successors.get(y)) and old in spent:
                    rights.successors[inner] = spent[old]
        return rights

    def assign(self) -> None:
        position = {op: index for index, op in enumerate(self.graph.ops)}
        self._last = {x: max(ops, key=position.__getitem__) for x, ops in self.readers.items()}
        for op in self.graph.ops:
            chosen: dict[int, int] = {}
            for result, operand in self.candidates(op):
                if self._last[self.base(op.inputs[operand])] is op:
                    chosen.setdefault(result, operand)
            op.in_place = tuple(sorted(chosen.items()))


def _honour_priorities(graph: Graph, buffers: _Buffers) -> None:
    eager = [op for op in graph.ops if op.settings.in_place_priority > 0]
    if not eager:
        return
    before = predecessors(graph)
    position = {op: index for index, op in enumerate(graph.ops)}
    for op in sorted(eager, key=lambda op: -op.settings.in_place_priority):
        for _, operand in buffers.candidates(op):
            others = [r for r in buffers.readers[buffers.base(op.inputs[operand])] if r is not op]
            start, stop = position[op], max(position[each] for each in (op, *others)) + 1
            window = graph.ops[start:stop]
            waiting = {op}
            for each in window:
                if not waiting.isdisjoint(before[each]):
                    waiting.add(each)
            if waiting.isdisjoint(others):
                graph.ops[start:stop] = sorted(window, key=waiting.__contains__)
                position.update((each, i) for i, each in enumerate(graph.ops[start:stop], start))
                # The constraint also keeps an op of lower priority from taking the buffer back.
                op.after = tuple(dict.fromkeys([*op.after, *others]))
                before[op] += others
                break
