"""Streams a stacked tensor one row a trip, where a loop scans it or stacks it."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite, unshared
from ipusim.ir.graph import Graph, Op, Spec, Tensor, constant
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.ops.exchange import RemoteLoad, RemoteStore, Transfer
from ipusim.ir.ops.movement import Broadcast, Reshape
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Buffer
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.stacks import add_rows
from ipusim.ir.transforms.memory.streaming.buffers import load
from ipusim.ir.transforms.simplify.prune import prune


@dataclass(frozen=True)
class StreamRows(Pass):
    """With `prefetches`, the IO tiles load the next trip's weights while this one computes."""

    prefetches: bool = False

    follows = ("Offload", "MainLoops")
    precedes = ("Pipeline", "UseIoTiles")

    def run(self, program: Program) -> None:
        by_rows: set[str] = set()
        pending = [program.main]
        while pending:  # callers first, since a load may sink through several loops
            graph = pending.pop()
            if any(map(_is_whole, graph.ops)) and any(isinstance(op, Loop) for op in graph.ops):
                by_rows |= _Sinker(graph, self.prefetches).run()
            pending += dict.fromkeys(below for op in graph.ops for below in op.subgraphs)
        for graph in program.graphs() if by_rows else ():
            rewrite(
                graph,
                lambda e, op: (
                    _row_by_row(e, op)
                    if _is_whole(op) and op.attrs["buffer"].name in by_rows
                    else None
                ),
            )
            prune(graph)


def _is_whole(op: Op) -> bool:
    return (
        isinstance(op, RemoteLoad | RemoteStore) and op.buffer.slots == 1 and bool(op.buffer.shape)
    )


def _in_rows(buffer: Buffer) -> Buffer:
    return dataclasses.replace(buffer, shape=buffer.shape[1:], slots=buffer.shape[0])


def _numbers(values: Iterable[int]) -> Tensor:
    return constant(list(values), np.int32)


def _row_by_row(e: Emitter, op: Op) -> Sequence[Tensor]:
    """A transfer of a whole tensor whose buffer now has a slot a row."""
    assert isinstance(op, Transfer)
    buffer, inner = _in_rows(op.buffer), Emitter(Graph("rows"))
    inner.settings, inner.origin = e.settings, e.origin
    slot, stacks = inner.parameter(Spec((), np.dtype(np.int32))), op.inputs[1:]
    fill = next((each for each in e.graph.ops[::-1] if stacks and stacks[0] in each.outputs), None)
    if isinstance(fill, Broadcast) and fill.inputs[0].is_constant and not fill.inputs[0].shape:
        stacks, row = [], [inner.full(buffer.spec, fill.inputs[0].data)]
    else:
        row = [inner.parameter(buffer.spec) for _ in stacks]
    inner.graph.outputs = inner.emit(op.kind, [slot, *row], buffer=buffer).outputs
    operands = Parts([], [_numbers(range(buffer.slots)), *stacks], [])
    return e.loop(inner.graph, operands, count=buffer.slots, role="rows").outputs


class _Sinker:
    def __init__(self, graph: Graph, prefetches: bool) -> None:
        self._graph, self._prefetches = graph, prefetches
        self._makers, self._names = graph.producers(), set[str]()

    def run(self) -> set[str]:
        for loop in [op for op in self._graph.ops if isinstance(op, Loop)]:
            self._postpone_clearing(loop)
            self._sink(loop)
        prune(self._graph)
        return self._names

    def _source(self, x: Tensor) -> Op | None:
        """What makes a tensor, behind the reshapes that keep its rows."""
        return self._makers.get(self._base(x))

    def _between(self, first: Op, last: Op, name: str) -> list[Op]:
        """The ops after `first`, up to `last`, that touch a buffer."""
        ops = self._graph.ops
        span = ops[ops.index(first) + 1 : ops.index(last) + 1]
        return [
            op for op in span if any(getattr(each, "name", None) == name for each in op.resources)
        ]

    def _postpone_clearing(self, loop: Loop) -> None:
        """An accumulator is cleared as soon as it is loaded, which has to wait for its reader."""
        ops = self._graph.ops
        for source in map(self._source, loop.operands.scanned):
            for op in (
                self._between(source, loop, source.buffer.name)
                if isinstance(source, RemoteLoad)
                else ()
            ):
                if isinstance(op, RemoteStore) and isinstance(
                    self._makers.get(op.inputs[1]), Broadcast
                ):
                    ops.remove(op)
                    ops.insert(ops.index(loop) + 1, op)

    def _loaded(self, x: Tensor, loop: Loop) -> Buffer | None:
        """The buffer from which a trip could load its part of `x` as well."""
        op = self._source(x)
        if not isinstance(op, RemoteLoad) or not _is_whole(op):
            return None
        stores = (
            inner
            for each in self._between(op, loop, op.buffer.name)
            for inner in _transfers(each)
            if inner.is_store
        )
        return None if any(each.buffer.name == op.buffer.name for each in stores) else op.buffer

    def _stored(self, y: Tensor, loop: Loop) -> list[RemoteStore]:
        found = [op for op in self._graph.ops if isinstance(op, RemoteStore) and _is_whole(op)]
        found = [op for op in found if self._base(op.inputs[1]) is y]
        return [op for op in found if self._between(loop, op, op.buffer.name) == [op]]

    def _base(self, x: Tensor) -> Tensor:
        while (
            isinstance(op := self._makers.get(x), Reshape) and op.inputs[0].shape[:1] == x.shape[:1]
        ):
            x = op.inputs[0]
        return x

    def _sink(self, loop: Loop) -> None:
        def sources(parameters: list[Tensor]) -> dict[int, Buffer]:
            found = {
                loop.body.inputs.index(x): self._loaded(loop.bindings[x], loop) for x in parameters
            }
            return {position: buffer for position, buffer in found.items() if buffer}

        is_counted = (loop.count or 0) > 1
        rows = sources(loop.parameters.scanned) if is_counted else {}
        wholes = sources([x for x in loop.parameters.captured if _is_scanned_inside(loop, x)])
        stores = {y: ops for y in loop.stacks if is_counted and (ops := self._stored(y, loop))}
        if not (rows or wholes or stores):
            return
        loop.map_subgraphs(unshared)
        body, e = loop.body, Emitter(Graph("loads"))
        e.settings, e.origin = dataclasses.replace(loop.settings, recompute=None), loop.origin
        gone = {body.inputs[position]: buffer for position, buffer in (rows | wholes).items()}
        unread = [loop.condition.inputs[position] for position in wholes] if loop.condition else []
        slot = add_rows(loop, _numbers(range(loop.trips))) if rows or stores else None
        written = {op.buffer for ops in stores.values() for op in ops}
        for x, buffer in gone.items():
            if x in loop.parameters.captured:
                value = load(e, buffer)
            elif self._prefetches and not buffer.scratch and buffer not in written:
                value = self._prefetched(e, loop, _in_rows(buffer))
            else:
                assert slot is not None
                value = e.op("remote_load", slot, buffer=_in_rows(buffer))
            e.emit("reshape", [value], shape=x.shape).outputs = [x]
        body.ops[:0] = e.graph.ops
        loop.rebind(
            Parts(*([x for x in part if x not in gone] for part in loop.parameters)), loop.bindings
        )
        if loop.condition:
            loop.condition.inputs = [x for x in loop.condition.inputs if x not in unread]
        e.graph = body
        for y, ops in stores.items():
            row = body.outputs[loop.outputs.index(y)]
            for op in ops:
                assert slot is not None
                buffer = _in_rows(op.buffer)
                e.emit(
                    "remote_store",
                    [slot, e.reshape(row, buffer.shape)],
                    buffer=buffer,
                )
                self._graph.ops.remove(op)
        self._names.update(buffer.name for buffer in (*rows.values(), *written))

    def _prefetched(self, e: Emitter, loop: Loop, buffer: Buffer) -> Tensor:
        """This trip's row, from the IO tiles, which then start on the next."""
        last, step = loop.trips - 1, -1 if loop.reverse else 1
        before = Emitter(Graph("first"))
        with e.like(tile_set="io", priority=e.settings.priority + 1):
            before.settings, before.origin = (
                dataclasses.replace(loop.settings, tile_set="io"),
                loop.origin,
            )
            first = before.op("remote_load", constant(last * loop.reverse, np.int32), buffer=buffer)
            following = add_rows(loop, _numbers(np.clip(np.arange(loop.trips) + step, 0, last)))
            held = Tensor(*buffer.spec)
            copy = e.emit("tile_copy", [held], destination="compute")
            ahead = e.emit("remote_load", [following], buffer=buffer)
            ahead.after = (copy,)
        ops = self._graph.ops
        ops[ops.index(loop) : ops.index(loop)] = before.graph.ops
        carried, scanned, captured = loop.parameters
        loop.body.outputs.insert(len(carried), ahead.output)
        loop.outputs = [
            *loop.outputs[: len(carried)],
            Tensor(*buffer.spec),
            *loop.outputs[len(carried) :],
        ]
        loop.rebind(Parts([*carried, held], scanned, captured), loop.bindings | {held: first})
        return copy.output


def _transfers(op: Op) -> list[Transfer]:
    inside = (inner for below in op.subgraphs for graph in below.graphs() for inner in graph.ops)
    return [each for each in (op, *inside) if isinstance(each, Transfer)]


def _is_scanned_inside(loop: Loop, x: Tensor) -> bool:
    """As a decoder's weights are, by the scan over layers within its loop over tokens."""
    position = loop.body.inputs.index(x)
    if loop.condition and loop.condition.reads()[loop.condition.inputs[position]]:
        return False
    readers = loop.body.consumers().get(x, [])
    return any(
        isinstance(op, Loop)
        and (
            x in op.operands.scanned
            or (
                x in op.operands.captured
                and _is_scanned_inside(op, op.body.inputs[op.inputs.index(x)])
            )
        )
        for op in readers
    )
