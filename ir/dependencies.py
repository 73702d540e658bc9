"""What must run before what: data, effects and ordering constraints."""

import heapq
from collections.abc import Callable, Hashable
from typing import Any

from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op


def predecessors(graph: Graph) -> dict[Op, list[Op]]:
    """For each op, those that have to run before it, once each."""
    producers = graph.producers()
    last_user: dict[Hashable, Op] = {}
    inside: dict[tuple[Graph, ...], list[Hashable]] = {}  # a pipeline calls each graph many times
    found = {}
    for op in graph.ops:
        earlier = dict.fromkeys(map(producers.get, op.inputs))
        earlier.pop(None, None)
        if op.after:
            earlier.update(dict.fromkeys(op.after))
        graphs = op.subgraphs
        if graphs and graphs not in inside:
            inside[graphs] = _in_order(op.resources)
        for resource in inside[graphs] if graphs else op.resources and _in_order(op.resources):
            if resource in last_user:
                earlier[last_user[resource]] = None
            last_user[resource] = op
        found[op] = list(earlier)
    return found  # type: ignore[return-value]


def _in_order(resources: frozenset[Hashable]) -> list[Hashable]:
    """The order of a set of strings differs between processes."""
    return sorted(resources, key=str)


def constrained(graph: Graph) -> set[Op]:
    """The ops at either end of an ordering constraint."""
    return {op for later in graph.ops if later.after for op in (later, *later.after)}


def successors(before: dict[Op, list[Op]]) -> dict[Op, list[Op]]:
    found: dict[Op, list[Op]] = {op: [] for op in before}
    for op, earlier in before.items():
        for predecessor in earlier:
            found[predecessor].append(op)
    return found


def sorted_ops(
    graph: Graph, key: Callable[[Op], Any] | None = None, before: dict[Op, list[Op]] | None = None
) -> list[Op]:
    """A valid order: of the ready ops, the least `key` and then the earliest goes first.

    `before` saves working out the graph's `predecessors` again.
    """
    before = before or predecessors(graph)
    if key is None and _is_valid(graph.ops, before):
        return list(graph.ops)
    key, after = key or (lambda op: 0), successors(before)
    position = {op: index for index, op in enumerate(graph.ops)}
    waiting = {op: len(earlier) for op, earlier in before.items()}
    ready = [(key(op), position[op]) for op in graph.ops if not waiting[op]]
    heapq.heapify(ready)
    order = []
    while ready:
        op = graph.ops[heapq.heappop(ready)[1]]
        order.append(op)
        for later in after[op]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (key(later), position[later]))
    if len(order) < len(graph.ops):
        steps = "\n  runs before ".join(map(str, _cycle(before, waiting)))
        raise GraphError(
            f"The ops of graph {graph.name} form a cycle:\n  {steps}\n"
            "Remove one of the ordering constraints among them."
        )
    return order


def _is_valid(order: list[Op], before: dict[Op, list[Op]]) -> bool:
    done: set[Op] = set()
    for op in order:
        if not done.issuperset(before[op]):
            return False
        done.add(op)
    return True


def _cycle(before: dict[Op, list[Op]], waiting: dict[Op, int]) -> list[Op]:
    path: dict[Op, int] = {}
    op = next(op for op, count in waiting.items() if count)
    while op not in path:
        path[op] = len(path)
        op = next(earlier for earlier in before[op] if waiting[earlier])
    return [op, *reversed(list(path)[path[op] :])]
