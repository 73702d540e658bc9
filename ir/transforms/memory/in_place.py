"""Lets ops write their results over operands that nothing will read again."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ipusim.ir.dependencies import predecessors
from ipusim.ir.graph import Graph, Kind, Op, Tensor
from ipusim.ir.ops.control import Control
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
        carried = carried_inputs(program)
        for graph in program.graphs():
            buffers = _Buffers(graph, carried.get(graph, []))
            _honour_priorities(graph, buffers)
            buffers.assign()


def carried_inputs(program: Program) -> dict[Graph, list[Tensor]]:
    """The inputs that belong to a graph, because every caller carries them."""
    found: dict[Graph, list[Tensor]] = {}
    for op in (op for op in program.ops() if isinstance(op, Control)):
        for graph in op.subgraphs:
            own = op.parts(graph.inputs).carried if graph in op.bodies else []
            found[graph] = min(own, found.get(graph, own), key=len)
    return found


class _Buffers:
    """Which buffers of a graph may be overwritten, and by whom."""

    def __init__(self, graph: Graph, carried: Collection[Tensor]) -> None:
        self.graph = graph
        self._bases = view_bases(graph)
        self._successors = {new: variable for variable, new in graph.updates.items()}
        self._partial: set[Tensor] = set()  # views that repeat or skip elements of their buffer
        self._owned = {*carried, *(x for x in graph.inputs if x.kind is Kind.STREAM)}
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
        self._preferred = dict(zip(graph.outputs, carried, strict=False)) | self._successors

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
        return sorted(found, key=lambda p: self._preferred.get(op.outputs[p[0]]) is not bases[p[1]])

    def assign(self) -> None:
        position = {op: index for index, op in enumerate(self.graph.ops)}
        last = {base: max(ops, key=position.__getitem__) for base, ops in self.readers.items()}
        for op in self.graph.ops:
            chosen: dict[int, int] = {}
            for result, operand in self.candidates(op):
                if last[self.base(op.inputs[operand])] is op:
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
