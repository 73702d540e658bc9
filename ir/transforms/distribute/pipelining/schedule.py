"""Software pipelining: rewrites a loop so that parts of different trips run at the same time.

The body is divided into cells. On tick t, the cell of time k works on trip t - k. Cells of times
0, 1 and 2, and five trips, give:

    tick     0  1 | 2  3  4 | 5  6
    time 0   0  1 | 2  3  4 |
    time 1      0 | 1  2  3 | 4
    time 2        | 0  1  2 | 3  4
             fill | steady  | flush

Each cell becomes one subgraph, which the fill, the steady loop and the flush all call. A tick ends
with the copies between cells. A value that has to wait for its reader does so in a stash.

The fill and the flush grow with the square of the times. So a deep pipeline has neither: it is one
loop, whose calls each start after a delay.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Origin, Section, Settings, Tensor, constant
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.transforms.distribute.pipelining.stashes import Stash, Stashes

_INDEX = np.dtype(np.int32)
LONGEST_WRITTEN_RAMP = 32  # ticks, which is enough to train on 16 stages


class Unit(NamedTuple):
    """Tiles that work at the same time as others. An IPU of None stands for all."""

    ipu: int | None
    tile_set: str = "compute"


class Cell(NamedTuple):
    time: int
    unit: Unit


class Label(NamedTuple):
    """How a cell appears in the IR."""

    name: str
    stage: int | None = None
    section: Section = Section.FORWARD


@dataclass(eq=False)
class _Part:
    """What one cell does, and the subgraph that does it."""

    cell: Cell
    label: Label
    ops: list[Op] = field(default_factory=list)
    carried: dict[Tensor, Tensor] = field(default_factory=dict)  # with their next values
    arrivals: dict[Tensor, Tensor] = field(default_factory=dict)  # of tensors from other units
    sends: dict[Tensor, list[tuple[Unit, Tensor]]] = field(default_factory=dict)
    stashes: dict[Tensor, Stash] = field(default_factory=dict)  # that it writes
    restores: dict[Tensor, Stash] = field(default_factory=dict)
    graph: Graph = field(default_factory=lambda: Graph(""))
    # The values between ticks that the subgraph changes, and those that it only reads.
    changes: list[Tensor] = field(default_factory=list)
    reads: list[Tensor] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        ipu, tile_set = self.cell.unit
        return Settings(ipu, self.label.stage, None, tile_set, self.label.section)  # type: ignore[arg-type]


class Schedule:
    """For a counted loop that stacks nothing, and slices nothing but its trip index.

    No op may read from a cell of a later time, or of the same time on another unit. That includes
    carried values, which belong to the cell that makes their next value. A `shared` one adds into
    the accumulator of another, and itself stays as it began.
    """

    def __init__(
        self,
        loop: Loop,
        cells: Mapping[Op, Cell],
        labels: Mapping[Cell, Label],
        stashes: Stashes,
        shared: Mapping[Tensor, Tensor],
    ) -> None:
        self._shared = shared
        self._labels, self._stashes, self._trips = labels, stashes, loop.trips
        body, given = loop.body, loop.bindings
        self._carried, self._indices, captured = loop.parameters
        self._whole = {x: given[x] for x in captured}
        self._first = {x: given[x] for x in self._carried}
        self._parts: dict[Cell, _Part] = {}
        self._fills: dict[Tensor, Settings] = {}  # the values between ticks that start as zeros

        homes = {y: cells[op] for op in body.ops for y in op.outputs}
        for old, new in loop.carries(body):
            homes[old] = homes[new]
            self._part(homes[new]).carried[old] = new
        for op in body.ops:
            self._part(cells[op]).ops.append(op)
        self._route(homes)
        # Later cells go first, so a stash is read before the same tick overwrites its entry.
        self._order = sorted(self._parts.values(), key=lambda part: -part.cell.time)
        for part in reversed(self._order):
            self._build(part)
        ramp = self._order[0].cell.time - self._order[-1].cell.time
        has_io = any(part.cell.unit.tile_set == "io" for part in self._order)
        self._is_deep = ramp > LONGEST_WRITTEN_RAMP and not has_io

    def emit(self, e: Emitter, role: str) -> list[Tensor]:
        """Emit the fill, the steady loop and the flush, and return what the loop returned."""
        state = {x: first for x, first in self._first.items() if x not in self._shared}
        for key, settings in self._fills.items():
            e.settings = settings
            state[key] = e.full(key.spec)
        start, end = self._order[-1].cell.time, self._order[0].cell.time
        last: dict[Unit, Op] = {}
        if self._is_deep:
            for part in self._order:
                e.settings = part.settings
                state.update((key, e.full(key.spec)) for key in part.arrivals.values())
            self._steady(e, state, self._trips, role, last)
            return [state.get(x, self._first[x]) for x in self._carried]
        for tick in range(start, end):
            self._tick(e, state, self._whole, tick, last, "fill")
        if (count := self._trips - (end - start)) > 0:
            self._steady(e, state, count, role, last)
        for tick in range(max(end, start + self._trips), end + self._trips):
            self._tick(e, state, self._whole, tick, last, "flush")
        return [state.get(x, self._first[x]) for x in self._carried]

    def _part(self, cell: Cell) -> _Part:
        if cell not in self._parts:
            self._parts[cell] = _Part(cell, self._labels.get(cell, Label("receive")))
        return self._parts[cell]

    def _route(self, homes: dict[Tensor, Cell]) -> None:
        waits: dict[tuple[Tensor, Cell], list[_Part]] = {}
        for part in list(self._parts.values()):
            time, unit = part.cell
            for x in dict.fromkeys(x for op in part.ops for x in op.inputs if x in homes):
                cell = homes[x]
                if cell.unit != unit:
                    sender, cell = self._parts[cell], Cell(cell.time + 1, unit)
                    arrivals = self._part(cell).arrivals
                    if x not in arrivals:
                        arrivals[x] = Tensor(*x.spec)
                        sender.sends.setdefault(x, []).append((unit, arrivals[x]))
                assert cell.time <= time, f"{x} is read before it is made"
                if cell.time < time:
                    waits.setdefault((x, cell), []).append(part)
        for (x, cell), readers in waits.items():
            longest = max(reader.cell.time for reader in readers) - cell.time
            writer = self._parts[cell]
            stash = writer.stashes[x] = self._stashes.new(x, min(longest, self._trips))
            for reader in readers:
                reader.restores[x] = stash
            if stash.ring:
                self._fills[stash.ring] = writer.settings

    def _build(self, part: _Part) -> None:
        graph = part.graph = Graph(part.label.name)
        e = Emitter(graph)
        e.settings = part.settings
        values: dict[Tensor, Tensor] = {}

        def take(key: Tensor) -> Tensor:
            return values.setdefault(key, e.parameter_like(key))

        operands = dict.fromkeys(x for op in part.ops for x in op.inputs)
        # A counter for each size of ring, since an IPU divides slowly, and None for the trip's.
        sizes = {stash.entries for stash in (*part.stashes.values(), *part.restores.values())}
        counters: dict[int | None, Tensor] = {n: Tensor((), _INDEX) for n in sorted(sizes - {1})}
        if not operands.keys().isdisjoint(self._indices):
            counters[None] = Tensor((), _INDEX)
        self._fills.update(dict.fromkeys(counters.values(), part.settings))
        rings = [stash.ring for stash in part.stashes.values() if stash.ring]
        part.changes = [*part.carried, *rings, *counters.values()]
        part.reads = [
            *part.arrivals.values(),
            *(stash.ring for stash in part.restores.values() if stash.ring),
            *(x for x in operands if x in self._whole),
        ]
        for key in (*part.changes, *part.reads):
            take(key)
        values.update((x, values[key]) for x, key in part.arrivals.items())
        if None in counters:
            values.update(dict.fromkeys(self._indices, values[counters[None]]))

        def slot(stash: Stash) -> Tensor:
            return values[counters[stash.entries]] if stash.entries > 1 else constant(0, _INDEX)

        def keep(tensors: list[Tensor]) -> None:
            for x in tensors:
                if stash := part.stashes.get(x):
                    stash.write(e, values, slot(stash), values[x])

        keep([*part.carried, *part.arrivals])
        copies: dict[Op, Op] = {}
        for op in part.ops:
            with e.like(op, recomputed=False, recompute=None):
                for x in op.inputs:
                    if x in part.restores and x not in values:
                        values[x] = part.restores[x].read(e, values, slot(part.restores[x]))
                (copy,) = e.copy_ops([op], values)
                copy.after = tuple(copies[earlier] for earlier in op.after if earlier in copies)
                copies[op] = copy
                for old, new in zip(op.outputs, copy.outputs, strict=True):
                    new.name = old.name
                keep(op.outputs)
        graph.outputs = [values[x] for x in (*part.carried.values(), *rings)]
        graph.outputs += [_advanced(e, values[key], period) for period, key in counters.items()]
        graph.outputs += [values[x] for x in part.sends]

    def _tick(
        self,
        e: Emitter,
        state: dict[Tensor, Tensor],
        whole: Mapping[Tensor, Tensor],
        tick: int | None,
        last: dict[Unit, Op],
        period: str,
    ) -> None:
        """Emit one tick, or with None any steady one. `last` keeps each unit's ops in order."""
        e.origin = Origin(module=f"pipeline/{period}")
        outgoing: dict[tuple[Unit, Unit], list[tuple[_Part, Tensor, Tensor]]] = {}

        def in_turn(first: int, unit: Unit) -> None:
            for op in e.graph.ops[first:]:
                op.after += (last[unit],) if unit in last else ()
                last[unit] = op

        for part in self._order:
            if tick is not None and not 0 <= tick - part.cell.time < self._trips:
                continue
            e.settings, first = part.settings, len(e.graph.ops)
            changes = [self._shared.get(key, key) for key in part.changes]
            arguments = [whole.get(key) or state[key] for key in (*changes, *part.reads)]
            if part.cell.unit.tile_set == "io":
                results = e.inline(part.graph, arguments)
            else:
                delay = {"delay": part.cell.time - self._order[-1].cell.time}
                kind, attrs = ("delayed_call", delay) if self._is_deep else ("call", {})
                call = e.emit(kind, arguments, body=part.graph, carried=len(changes), **attrs)
                results = call.outputs
            in_turn(first, part.cell.unit)
            state.update(zip(changes, results, strict=False))
            for x, sent in zip(part.sends, results[len(part.changes) :], strict=True):
                for unit, key in part.sends[x]:
                    outgoing.setdefault((part.cell.unit, unit), []).append((part, sent, key))

        for (source, destination), parcels in outgoing.items():
            senders, operands, keys = zip(*parcels, strict=True)
            e.settings, first = senders[0].settings, len(e.graph.ops)
            if source.tile_set == destination.tile_set:
                copy = e.emit("ipu_copy", operands, source=source.ipu, destination=destination.ipu)
            else:
                io = source if source.tile_set == "io" else destination
                e.settings = dataclasses.replace(e.settings, ipu=io.ipu)
                copy = e.emit("tile_copy", operands, destination=destination.tile_set)
                copy.after = (last[destination],) if destination in last else ()
            in_turn(first, source)
            state.update(zip(keys, copy.outputs, strict=True))

    def _steady(
        self, e: Emitter, state: dict[Tensor, Tensor], count: int, role: str, last: dict[Unit, Op]
    ) -> None:
        body = Emitter(Graph("steady_state"))
        inner = {key: body.parameter_like(key) for key in state}
        whole = {key: body.parameter_like(key) for key in self._whole}
        self._tick(body, inner, whole, None, {}, "steady state")
        body.graph.outputs = list(inner.values())
        e.settings, e.origin = Settings(), body.origin
        operands = Parts(list(state.values()), [], list(self._whole.values()))
        loop = e.loop(body.graph, operands, count=count, role=role, steady=True)
        loop.after = tuple(last.values())
        last.update(dict.fromkeys(last, loop))
        state.update(zip(list(state), loop.outputs, strict=True))


def _advanced(e: Emitter, counter: Tensor, period: int | None) -> Tensor:
    """The counter's next value, which is zero again after `period` steps."""
    following = e.op("add", counter, constant(1, _INDEX))
    if period is None:
        return following
    if period.bit_count() == 1:
        return e.op("and", following, constant(period - 1, _INDEX))
    wraps = e.op("eq", following, constant(period, _INDEX))
    return e.op("select", wraps, following, constant(0, _INDEX))
