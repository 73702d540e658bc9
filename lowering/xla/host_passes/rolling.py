"""Folds a pipeline's fill and flush back into its loop.

An IPU holds a stage's code once however often it is called, but XLA compiles every call afresh:
seven times over for four stages. The folded loop runs the same calls on the same operands in the
same ticks, each under a condition. That is checked op by op, and if it fails nothing is folded.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.control import Call, Loop, Parts
from ipusim.ir.ops.exchange import IpuCopy, TileCopy, Transfer
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.lowering.xla.host_passes.delays import TICK, guard

LEAST_SAVED_OPS = 400  # fewer compile in a moment, and run faster without conditions


@dataclass(frozen=True)
class RollPipeline(Pass):
    precedes = ("SeedRounding", "AddChecks", "InlineCalls")

    @staticmethod
    def pays_off(program: Program) -> bool:
        return any(_saved_ops(graph) >= LEAST_SAVED_OPS for graph in program.graphs())

    def run(self, program: Program) -> None:
        graphs = program.graphs()
        for graph in graphs:
            rewrite(graph, lambda _, op: op.inputs if isinstance(op, IpuCopy | TileCopy) else None)
        for graph in graphs:
            if loop := _steady_loop(graph):
                _Roller(graph, loop).run()


def _steady_loop(graph: Graph) -> Loop | None:
    loops = (op for op in graph.ops if isinstance(op, Loop))
    return next((loop for loop in loops if loop.steady and not loop.ramp), None)


def _saved_ops(graph: Graph) -> int:
    calls = [op for op in graph.ops if isinstance(op, Call)] if _steady_loop(graph) else []
    return sum(len(below.ops) for op in calls for below in op.body.graphs())


def _key(op: Op) -> Hashable:
    """What a tick's op has in common with its twins in other ticks."""
    work = op.buffer if isinstance(op, Transfer) else op.subgraphs or op
    return op.kind, work, op.settings.priority


class _Roller:
    """An op of the folded loop runs in a window of ticks, and otherwise leaves things be."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self._graph, self._loop, self._body = graph, loop, loop.body
        self._state, self._whole = loop.parameters.carried, loop.operands.captured
        self._previous = dict(zip(self._body.outputs, self._state, strict=True))
        for op in self._body.ops:
            if isinstance(op, Call):  # two stages may add to one accumulator in a tick
                self._previous.update(zip(op.outputs, op.parts(op.inputs).carried, strict=False))
        self._first: dict[Tensor, Tensor | None] = dict.fromkeys(self._state)

        position = graph.ops.index(loop)
        self._fill, self._flush = map(self._twins, (graph.ops[:position], graph.ops[position:]))
        start = max(map(len, self._fill.values()))
        self._steady = range(start, start + loop.trips)
        self._windows = {
            op: range(start - len(self._fill[op]), self._steady.stop + len(self._flush[op]))
            for op in self._body.ops
        }
        self._ticks = max(window.stop for window in self._windows.values())

    def run(self) -> None:
        graph, loop = self._graph, self._loop
        if not all(y in self._previous for op in self._body.ops for y in op.outputs):
            return
        filled = self._replay(self._state, range(self._steady.start), self._fill)
        last = self._replay(loop.outputs, range(self._steady.stop, self._ticks), self._flush)
        if filled is None or last is None or not all(map(self._is_given, filled, loop.inputs)):
            return
        removed = {op for twins in (*self._fill.values(), *self._flush.values()) for op in twins}
        kept = [op for op in graph.ops if op not in removed]
        read = {*graph.results, *(x for op in kept if op is not loop for x in op.inputs)}
        made = {y for op in (loop, *removed) for y in op.outputs}
        if not read & made <= set(last) or not made.isdisjoint(self._first.values()):
            return

        position = kept.index(loop)
        graph.ops = kept[:position]
        e = Emitter(graph)
        first = [given or e.full(x.spec) for x, given in self._first.items()]
        ticks = e.op("iota", shape=(self._ticks,), dtype=TICK, axis=0)
        operands = Parts(first, [ticks], self._whole)
        folded = e.loop(self._guarded(), operands, count=self._ticks, role=loop.role)
        for x, index in {x: index for index, x in enumerate(last)}.items():
            folded.outputs[index] = x
        graph.ops += kept[position + 1 :]
        for op in graph.ops:
            op.after = ()

    def _twins(self, ops: list[Op]) -> dict[Op, list[Op]]:
        found: dict[Hashable, list[Op]] = {}
        for op in ops:
            found.setdefault(_key(op), []).append(op)
        return {op: found.get(_key(op), []) for op in self._body.ops}

    def _is_given(self, value: Tensor, actual: Tensor) -> bool:
        """Whether an op that reads `value` in the folded loop gets what its twin got.

        A carried value that nothing has written yet starts as whatever its first reader needs.
        """
        if value in self._first:
            first = self._first[value] = self._first[value] or actual
            return first is actual
        return value is actual

    def _replay(
        self, state: list[Tensor], ticks: range, twins: dict[Op, list[Op]]
    ) -> list[Tensor] | None:
        """The carried values after these ticks, or None if the twins do something else."""
        waiting = {op: deque(ops) for op, ops in twins.items()}
        for tick in ticks:
            values = dict(zip(self._body.inputs, [*state, *self._whole], strict=True))
            for op in self._body.ops:
                results = [values[self._previous[y]] for y in op.outputs]
                if tick in self._windows[op]:
                    twin = waiting[op].popleft()
                    operands = [values.get(x, x) for x in op.inputs]
                    if not all(map(self._is_given, operands, twin.inputs)):
                        return None
                    results = twin.outputs
                values.update(zip(op.outputs, results, strict=True))
            state = [values.get(x, x) for x in self._body.outputs]
        return state

    def _guarded(self) -> Graph:
        tick = Tensor((), TICK)
        inputs = [*self._state, tick, *self._loop.parameters.captured]
        e = Emitter(Graph("ticks", inputs, self._body.outputs))
        for op, window in self._windows.items():
            guard(e, op, tick, window, [self._previous[y] for y in op.outputs])
        return e.graph
