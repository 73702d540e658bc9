"""Orders a graph's ops so that few bytes are live at once.

The best order is NP-hard to find, so three cheap ones are compared: the order as written, the
same with greedy moves, and depth first from the results. Ties go to the earlier of these.
"""

from collections.abc import Collection

from ipusim.ir.dependencies import predecessors, sorted_ops, successors
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.exchange import HostLoad, RemoteLoad
from ipusim.ir.views import is_view


def schedule(graph: Graph) -> None:
    """Reorder `graph.ops`. Phases and priorities outrank memory."""
    before = predecessors(graph)
    if (order := sorted_ops(graph, before=before)) != graph.ops:
        graph.ops = order
        before = predecessors(graph)
    memory, after = _Memory(graph), successors(before)
    lazy = {
        op
        for op in graph.ops
        if op.settings.recomputed or not memory.reads[op] or isinstance(op, (HostLoad, RemoteLoad))
    }
    candidates = [
        graph.ops,
        _greedy(graph, memory, before, after, lazy),
        _greedy(graph, memory, before, after, before),
    ]
    graph.ops = min(candidates, key=memory.peak)
    if any(op.settings.priority or op.settings.phase is not None for op in graph.ops):
        graph.ops = sorted_ops(graph, _urgency, before)


def _urgency(op: Op) -> tuple[int, float]:
    return op.settings.phase or 0, -op.settings.priority


class _Memory:
    """Which buffers each op reads and makes. A view lives in its operand's buffer.

    Buffers go by number. Inputs and constants have none.
    """

    def __init__(self, graph: Graph) -> None:
        owners: dict[Tensor, int | None] = {}
        self.sizes: list[int] = []
        self.holders: list[list[Op]] = []  # the ops that read each buffer
        self.made: dict[Op, int] = {}
        self.reads: dict[Op, list[int]] = {}
        for op in graph.ops:
            reads = self.reads[op] = []
            for buffer in map(owners.get, op.inputs):
                if buffer is not None and buffer not in reads:
                    reads.append(buffer)
                    self.holders[buffer].append(op)
            self.made[op] = 0
            if is_view(op):
                owners[op.output] = owners.get(op.inputs[0])
                continue
            for tensor in op.outputs:
                owners[tensor] = len(self.sizes)
                self.sizes.append(tensor.nbytes)
                self.holders.append([])
                self.made[op] += self.sizes[-1]
        self.readers = list(map(len, self.holders))
        for buffer in map(owners.get, graph.results):
            if buffer is not None:
                self.readers[buffer] += 1
        self.rivals = _readers_of_old_values(graph)

    def peak(self, order: list[Op]) -> int:
        unread = self.readers.copy()
        live = highest = 0
        for op in order:
            live += self.made[op]
            if live > highest:
                highest = live
            for buffer in self.reads[op]:
                unread[buffer] -= 1
                if not unread[buffer]:
                    live -= self.sizes[buffer]
        return highest


def _readers_of_old_values(graph: Graph) -> dict[Op, set[Op]]:
    """For an op that makes a variable's new value, the others that read its old one."""
    overwritten = {new: variable for variable, new in graph.updates.items()}
    consumers = graph.consumers() if overwritten else {}
    return {
        op: {r for y in op.outputs if y in overwritten for r in consumers.get(overwritten[y], ())}
        - {op}
        for op in graph.ops
        if not overwritten.keys().isdisjoint(op.outputs)
    }


def _greedy(
    graph: Graph,
    memory: _Memory,
    before: dict[Op, list[Op]],
    after: dict[Op, list[Op]],
    lazy: Collection[Op],
) -> list[Op]:
    """Keep the written order, but run lazy ops when needed and shrinking ops when ready."""
    done: dict[Op, None] = {}
    unread, reads = memory.readers.copy(), memory.reads
    waiting = {op: len(earlier) for op, earlier in before.items()}

    def shrinks(op: Op) -> bool:
        freed = 0
        for buffer in reads[op]:
            if unread[buffer] == 1:
                freed += memory.sizes[buffer]
        if freed < memory.made[op] or not reads[op]:
            return False
        # A variable's new value can take its place only once the old one has been read.
        return op not in memory.rivals or memory.rivals[op] <= done.keys()

    def run(first: Op) -> None:
        pending = [first]
        while pending:
            op = pending.pop()
            if op in done or waiting[op] or not (op is first or shrinks(op)):
                continue
            done[op] = None
            for buffer in reads[op]:
                unread[buffer] -= 1
                if unread[buffer] == 1:
                    pending += [r for r in memory.holders[buffer] if not r.settings.recomputed]
            for later in reversed(after[op]):
                waiting[later] -= 1
                if op.settings.recomputed or not later.settings.recomputed:
                    pending.append(later)

    for wanted in graph.ops:
        if wanted in done or (after[wanted] and wanted in lazy):
            continue
        stack = [(wanted, iter(before[wanted]))]
        while stack:
            for earlier in stack[-1][1]:
                if earlier not in done:
                    stack.append((earlier, iter(before[earlier])))
                    break
            else:
                run(stack.pop()[0])
    return list(done)
