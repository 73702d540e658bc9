"""Orders a graph's ops so that few bytes are live at once.

The best order is NP-hard to find, so three cheap ones are compared: the order as written, the
same with greedy moves, and depth first from the results. Ties go to the earlier of these.
"""

from collections import Counter
from collections.abc import Callable

from ipusim.ir.dependencies import predecessors, sorted_ops, successors
from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.exchange import HostLoad, RemoteLoad


def schedule(graph: Graph) -> None:
    """Reorder `graph.ops`. Phases and priorities outrank memory."""
    graph.ops = sorted_ops(graph)
    memory = _Memory(graph)
    before = predecessors(graph)
    after = successors(before)

    def waits_for_demand(op: Op) -> bool:
        has_no_operand = all(memory.owner(tensor) is None for tensor in op.inputs)
        return op.settings.recomputed or isinstance(op, HostLoad | RemoteLoad) or has_no_operand

    candidates = [
        graph.ops,
        _greedy(graph, memory, before, after, waits_for_demand),
        _greedy(graph, memory, before, after, lambda op: True),
    ]
    graph.ops = min(candidates, key=memory.peak)
    if any(op.settings.priority or op.settings.phase is not None for op in graph.ops):
        graph.ops = sorted_ops(graph, lambda op: (op.settings.phase or 0, -op.settings.priority))


class _Memory:
    """Which buffers each op reads and makes. A view lives in its operand's buffer."""

    def __init__(self, graph: Graph) -> None:
        self._owners: dict[Tensor, Tensor | None] = {}
        self.made: dict[Op, int] = {}
        self.reads: dict[Op, list[Tensor]] = {}
        for op in graph.ops:
            owners = (self.owner(tensor) for tensor in op.inputs)
            self.reads[op] = list(dict.fromkeys(owner for owner in owners if owner is not None))
            if op.has(Trait.VIEW):
                self._owners[op.output] = self.owner(op.inputs[0])
                self.made[op] = 0
            else:
                self._owners.update((tensor, tensor) for tensor in op.outputs)
                self.made[op] = sum(tensor.nbytes for tensor in op.outputs)
        self.readers = Counter(tensor for reads in self.reads.values() for tensor in reads)
        self.readers.update(filter(None, map(self.owner, graph.results)))

    def owner(self, tensor: Tensor) -> Tensor | None:
        """The activation whose buffer holds `tensor`; None for inputs and constants."""
        return self._owners.get(tensor)

    def peak(self, order: list[Op]) -> int:
        unread = self.readers.copy()
        live = highest = 0
        for op in order:
            live += self.made[op]
            highest = max(highest, live)
            for tensor in self.reads[op]:
                unread[tensor] -= 1
                if not unread[tensor]:
                    live -= tensor.nbytes
        return highest


def _greedy(
    graph: Graph,
    memory: _Memory,
    before: dict[Op, list[Op]],
    after: dict[Op, list[Op]],
    is_lazy: Callable[[Op], bool],
) -> list[Op]:
    """Keep the written order, but run lazy ops when needed and shrinking ops when ready."""
    done: dict[Op, None] = {}
    unread = memory.readers.copy()
    waiting = {op: len(earlier) for op, earlier in before.items()}
    consumers = graph.consumers()
    overwritten = {new: variable for variable, new in graph.updates.items()}
    holders: dict[Tensor, list[Op]] = {}
    for op, reads in memory.reads.items():
        for tensor in reads:
            holders.setdefault(tensor, []).append(op)

    def shrinks(op: Op) -> bool:
        freed = sum(tensor.nbytes for tensor in memory.reads[op] if unread[tensor] == 1)
        if freed < memory.made[op] or not memory.reads[op]:
            return False
        # A variable's new value can take its place only once the old one has been read.
        variables = (overwritten[tensor] for tensor in op.outputs if tensor in overwritten)
        return all(r is op or r in done for v in variables for r in consumers.get(v, ()))

    def run(first: Op) -> None:
        pending = [first]
        while pending:
            op = pending.pop()
            if op in done or waiting[op] or not (op is first or shrinks(op)):
                continue
            done[op] = None
            for tensor in memory.reads[op]:
                unread[tensor] -= 1
                if unread[tensor] == 1:
                    pending += (r for r in holders[tensor] if not r.settings.recomputed)
            for later in reversed(after[op]):
                waiting[later] -= 1
                if op.settings.recomputed or not later.settings.recomputed:
                    pending.append(later)

    for wanted in graph.ops:
        if after[wanted] and is_lazy(wanted):
            continue
        stack = [(wanted, iter(before[wanted]))]
        while stack:
            op, needs = stack[-1]
            missing = next((earlier for earlier in needs if earlier not in done), None)
            if missing is None:
                run(stack.pop()[0])
            else:
                stack.append((missing, iter(before[missing])))
    return list(done)
