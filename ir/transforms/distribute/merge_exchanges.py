"""Orders and merges copies between IPUs, and transfers to the host and to streaming memory.

Each exchange costs a sync and a latency, which its members share.
"""

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ipusim.ir.dependencies import predecessors, sorted_ops
from ipusim.ir.editing import redirect
from ipusim.ir.graph import Graph, Op, Section
from ipusim.ir.ops.exchange import IpuCopy, RemoteLoad, Transfer
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.views import is_view

# How much a merged exchange may hold on the tiles for longer than the schedule would. Beyond
# this size a transfer takes far longer than its latency, so merging would gain little.
_SLACK_BYTES = 64 * 1024


@dataclass(frozen=True)
class MergeIpuCopies(Pass):
    """Sends early what another IPU waits for, and joins copies between the same two IPUs."""

    follows = ("InsertIpuCopies", "Schedule")

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(isinstance(op, IpuCopy) for op in graph.ops):
                _hold_back_large_updates(graph)
                before = predecessors(graph)
                _send_early(graph, before)
                _fuse(graph, _gather(graph, before, _link, lambda op: math.inf))


@dataclass(frozen=True)
class MergeExchanges(Pass):
    """Brings nearby transfers together under one `merged` label. A phase merges all it can."""

    follows = ("Schedule",)

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if sum(_channel(op) is not None for op in graph.ops) < 2:
                continue
            taken = [op.merged or 0 for op in graph.ops if isinstance(op, Transfer)]
            exchanges = _gather(graph, predecessors(graph), _channel, _slack)
            for label, members in zip(itertools.count(max(taken) + 1), exchanges):
                for op in members:
                    assert isinstance(op, Transfer)
                    op.merged = label


def _link(op: Op) -> Hashable:
    if not isinstance(op, IpuCopy):
        return None
    return op.source, op.destination, op.settings.tile_set


def _channel(op: Op) -> Hashable:
    if not isinstance(op, Transfer) or op.merged is not None:
        return None
    s = op.settings
    return op.buffer.space, op.overlapped, s.ipu, s.tile_set, s.phase, s.section


def _slack(op: Op) -> float:
    return _SLACK_BYTES if op.settings.phase is None else math.inf


def _hold_back_large_updates(graph: Graph) -> None:
    """A tied weight's gradient must not arrive while its IPU is still full of activations."""
    copies = [op for op in graph.ops if isinstance(op, IpuCopy) and _bytes(op) > _SLACK_BYTES]
    unread = {op.outputs[0]: op for op in copies if len(op.outputs) == 1}
    busy: dict[int | None, Op] = {}
    for op in graph.ops if unread else ():
        is_update = op.settings.section is Section.UPDATE
        for copy in [unread.pop(x) for x in dict.fromkeys(op.inputs) if x in unread]:
            if is_update and (last := busy.get(copy.destination)):
                copy.after += (last,)
        if not is_update and not isinstance(op, IpuCopy):
            busy[op.settings.ipu] = op


def _send_early(graph: Graph, before: dict[Op, list[Op]]) -> None:
    """Run copies, and the update ops that feed them, as soon as they can run.

    An IPU works in order. If it updated its weights before it sent its part of a global norm, or
    the learning rate, the updates of different IPUs would run one after another.
    """
    urgent: set[Op] = set()
    for op in reversed(graph.ops):
        if isinstance(op, IpuCopy) or op in urgent:
            urgent.add(op)
            urgent.update(each for each in before[op] if each.settings.section is Section.UPDATE)
    hops: dict[Op, int] = {}  # the copies that an urgent op has to wait for, one after another
    for op in (op for op in graph.ops if op in urgent):
        waits = (hops[each] + isinstance(each, IpuCopy) for each in before[op] if each in urgent)
        hops[op] = max(waits, default=0)
    graph.ops = sorted_ops(graph, lambda op: hops.get(op, math.inf), before)


@dataclass(eq=False, slots=True)
class _Exchange:
    position: int
    work: int  # how many ops that take time come before it
    members: list[Op] = field(default_factory=list)
    moved_bytes: int = 0
    is_awaited: bool = False


def _gather(
    graph: Graph,
    before: dict[Op, list[Op]],
    key: Callable[[Op], Hashable],
    slack: Callable[[Op], float],
) -> list[list[Op]]:
    """Move ops of one key next to each other where they are independent, and return the groups.

    An op goes back to the last exchange if it can. Otherwise that exchange comes forward to it.
    """
    homes: dict[Op, _Exchange] = {}
    latest: dict[Hashable, _Exchange] = {}
    work = 0
    for index, op in enumerate(graph.ops):
        for earlier in before[op]:
            homes[earlier].is_awaited = True
        exchange = _Exchange(index, work)
        channel = key(op)
        if channel is None:
            work += not is_view(op)
        elif last := latest.get(channel):
            is_apart = last.work < work
            back = last.moved_bytes + is_apart * _bytes(op)
            forward = sum(map(_bytes, last.members)) if is_apart and slack(op) < math.inf else 0
            others = (e for e in before[op] if homes[e] is not last or not _only_read(e, op))
            if back <= slack(op) and all(homes[e].position < last.position for e in others):
                exchange, last.moved_bytes = last, back
            elif forward <= slack(op) and not last.is_awaited:
                exchange, last.position, last.work = last, index, work
        exchange.members.append(op)
        homes[op] = latest[channel] = exchange
    graph.ops.sort(key=lambda op: homes[op].position)
    return [each.members for each in dict.fromkeys(homes.values()) if len(each.members) > 1]


def _only_read(first: Op, second: Op) -> bool:
    """Two loads from one buffer can share an exchange, though they keep their order."""
    are_loads = isinstance(first, RemoteLoad) and isinstance(second, RemoteLoad)
    return are_loads and first.output not in second.inputs


def _bytes(op: Op) -> int:
    return sum(x.nbytes for x in op.outputs or op.inputs)


def _fuse(graph: Graph, groups: list[list[Op]]) -> None:
    successors: dict[Op, tuple[Op, ...]] = {}
    for first, *others in groups:
        members = [first, *others]
        first.inputs = [x for op in members for x in op.inputs]
        first.outputs = [y for op in members for y in op.outputs]
        first.after = tuple(earlier for op in members for earlier in op.after)
        successors.update(dict.fromkeys(others, (first,)))
    graph.ops = [op for op in graph.ops if op not in successors]
    for op in graph.ops:
        if op.after:
            op.after = redirect(op.after, successors)
