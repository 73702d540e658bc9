"""Folds a pipeline's fill and flush back into its loop, in the copy that XLA compiles.

An IPU holds a stage's code once however often it is called, but XLA compiles every call afresh:
seven times over for four stages. The folded loop runs the same calls on the same operands in the
same ticks, each under a condition. That is checked op by op, and if it fails nothing is folded.
"""

from collections import deque
from collections.abc import Hashable

import numpy as np

from ipusim.ir.editing import Emitter, clone_program, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, constant
from ipusim.ir.program import Program
from ipusim.ir.transforms.pipelining.schedule import STEADY_STATE

LEAST_SAVED_OPS = 400  # fewer compile in a moment, and run faster without conditions
_INDEX = np.dtype(np.int32)


def rolled(program: Program) -> Program:
    """The program itself, or an equal one that compiles faster."""
    if not any(_saved_ops(graph) >= LEAST_SAVED_OPS for graph in program.graphs()):
        return program
    program = clone_program(program)
    graphs = program.graphs()
    for graph in graphs:
        rewrite(graph, lambda _, op: op.inputs if op.kind in ("ipu_copy", "tile_copy") else None)
    for graph in graphs:
        if loop := _steady_loop(graph):
            _Roller(graph, loop).run()
    return program


def _steady_loop(graph: Graph) -> Op | None:
    loops = (op for op in graph.ops if op.kind == "loop")
    return next((op for op in loops if op.attrs["body"].name == STEADY_STATE), None)


def _saved_ops(graph: Graph) -> int:
    calls = [op for op in graph.ops if op.kind == "call"] if _steady_loop(graph) else []
    return sum(len(below.ops) for op in calls for below in op.attrs["body"].graphs())


def _key(op: Op) -> Hashable:
    """What a tick's op has in common with its twins in other ticks."""
    return op.kind, op.attrs.get("body") or op.attrs.get("buffer") or op


class _Roller:
    def __init__(self, graph: Graph, loop: Op) -> None:
        self._graph, self._loop = graph, loop
        self._body: Graph = loop.attrs["body"]
        self._carried: int = loop.attrs["carried"]
        self._inputs = set(self._body.inputs)
        self._first: dict[Tensor, Tensor] = {}  # what each carried value starts as
        position = graph.ops.index(loop)
        self._fill, self._flush = map(self._twins, (graph.ops[:position], graph.ops[position:]))

    def _twins(self, ops: list[Op]) -> dict[Op, list[Op]]:
        found: dict[Hashable, list[Op]] = {}
        for op in ops:
            found.setdefault(_key(op), []).append(op)
        return {op: found.get(_key(op), []) for op in self._body.ops}

    def run(self) -> None:
        graph, loop, carried = self._graph, self._loop, self._carried
        start = max(map(len, self._fill.values()))
        stop = start + loop.attrs["count"]
        windows = {
            op: range(start - len(self._fill[op]), stop + len(self._flush[op]))
            for op in self._body.ops
        }
        ticks = max(window.stop for window in windows.values())
        state = self._replay(self._body.inputs[:carried], range(start), windows, self._fill)
        if state is None or not all(map(self._is_given, state, loop.inputs)):
            return
        state = self._replay(loop.outputs, range(stop, ticks), windows, self._flush)
        removed = {op for twins in (*self._fill.values(), *self._flush.values()) for op in twins}
        kept = [op for op in graph.ops if op not in removed]
        read = {*graph.results, *(x for op in kept if op is not loop for x in op.inputs)}
        made = {y for op in (loop, *removed) for y in op.outputs}
        if (
            state is None
            or not read & made <= set(state)
            or not made.isdisjoint(self._first.values())
        ):
            return

        index = kept.index(loop)
        graph.ops = kept[:index]
        e = Emitter(graph)
        first = [self._first.get(x) or e.full(x.spec) for x in self._body.inputs[:carried]]
        operands = [
            *first,
            e.op("iota", shape=(ticks,), dtype=_INDEX, axis=0),
            *loop.inputs[carried:],
        ]
        changes = {"body": self._guarded(windows), "count": ticks, "sliced": 1}
        whole = e.emit("loop", operands, **{**loop.attrs, **changes})
        whole.outputs = [x or y for x, y in zip(state, whole.outputs, strict=True)]
        graph.ops += kept[index + 1 :]
        for op in graph.ops:
            op.after = ()

    def _is_given(self, value: Tensor | None, actual: Tensor) -> bool:
        """Whether an op that reads `value` in the folded loop gets what its twin got."""
        if value is not None and value in self._inputs:
            return self._first.setdefault(value, actual) is actual
        return value is actual

    def _replay(
        self,
        initial: list[Tensor],
        ticks: range,
        windows: dict[Op, range],
        twins: dict[Op, list[Op]],
    ) -> list[Tensor | None] | None:
        """The carried values after these ticks, or None if the twins do something else."""
        body = self._body
        state: list[Tensor | None] = list(initial)
        waiting = {op: deque(ops) for op, ops in twins.items()}
        for tick in ticks:
            values = dict(
                zip(body.inputs, [*state, *self._loop.inputs[self._carried :]], strict=True)
            )
            for op in body.ops:
                operands = [values.get(x) for x in op.inputs]
                if tick in windows[op]:
                    twin = waiting[op].popleft()
                    if not all(map(self._is_given, operands, twin.inputs)):
                        return None
                    values.update(zip(op.outputs, twin.outputs, strict=True))
                else:
                    values.update(
                        zip(op.outputs, operands[: op.attrs.get("carried", 0)], strict=False)
                    )
            state = [values.get(x) for x in body.outputs]
        return state

    def _guarded(self, windows: dict[Op, range]) -> Graph:
        body = self._body
        e = Emitter(Graph("ticks", list(body.inputs), body.outputs))
        tick = Tensor((), _INDEX)
        e.graph.inputs.insert(self._carried, tick)
        for op in body.ops:
            start, stop = (constant(n, _INDEX) for n in (windows[op].start, windows[op].stop))
            is_active = e.op("and", e.op("ge", tick, start), e.op("lt", tick, stop))
            skip, run = Emitter(Graph("idle")), Emitter(Graph("active"))
            given = [skip.parameter(x.spec) for x in op.inputs][: op.attrs.get("carried", 0)]
            skip.graph.outputs = [*given, *(skip.full(y.spec) for y in op.outputs[len(given) :])]
            operands = [run.parameter(x.spec) for x in op.inputs]
            with run.like(op):
                run.graph.outputs = list(run.emit(op.kind, operands, **op.attrs).outputs)
            e.emit(
                "if", [is_active, *op.inputs], branches=(skip.graph, run.graph)
            ).outputs = op.outputs
        return e.graph
