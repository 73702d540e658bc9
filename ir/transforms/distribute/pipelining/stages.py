"""Divides a loop's body into the cells of a pipeline.

Of S stages, stage s runs its forward ops at time s and its backward ops at time 2 (S - 1) - s, on
the same IPU. So the last stage does both at once.
"""

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.ops.control import Call, Loop
from ipusim.ir.ops.exchange import HostLoad, RemoteLoad, RemoteStore, Transfer
from ipusim.ir.transforms.distribute.pipelining.schedule import Cell, Label, Unit
from ipusim.ir.transforms.distribute.placement.places import Place, move, ops_inside
from ipusim.ir.transforms.distribute.repeat import is_free, repeat_for_readers


def open_calls(body: Graph) -> None:
    """Inline the calls that span stages, and refuse other such ops."""

    def inline(e: Emitter, op: Op) -> list[Tensor] | None:
        if op.settings.ipu is not None:
            return None
        if not isinstance(op, Call):
            raise GraphError(
                f"Cannot pipeline {op}: it holds ops of several stages, but runs as a whole. "
                "Put all of it in one stage, or write it out."
            )
        return e.inline(op.body, op.inputs)

    while rewrite(body, inline):
        pass


class Stages:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._body = loop, loop.body
        self._ipus = {op.settings.stage or 0: op.settings.ipu or 0 for op in self._body.ops}
        self._last = max(self._ipus)
        self._times: dict[Op, int] = {}

    def cells(self) -> tuple[dict[Op, Cell], dict[Cell, Label]]:
        self._time_ops()
        self._repeat_cheap_ops()
        self._settle_carried()
        self._require_ordered_effects()
        for op in self._body.ops:
            stage = self._stage(self._times[op])
            if op.settings.stage != stage:
                move(op, Place(stage, self._ipus[stage]))
        times = {*self._times.values(), *(time + 1 for time in self._times.values())}
        cells = {
            t: Cell(t, Unit(self._ipus[s])) for t in times if (s := self._stage(t)) in self._ipus
        }
        labels = {cell: self._label(time) for time, cell in cells.items()}
        return {op: cells[self._times[op]] for op in self._body.ops}, labels

    def _stage(self, time: int) -> int:
        return min(time, 2 * self._last - time)

    def _label(self, time: int) -> Label:
        stage = self._stage(time)
        if time == self._last:
            return Label(f"stage_{stage}", stage)
        section = Section.FORWARD if time < self._last else Section.BACKWARD
        return Label(f"stage_{stage}_{section}", stage, section)

    def _time_ops(self) -> None:
        """An op that cannot run at its stage's time, such as a sum of gradients, runs later."""
        ops, times = self._body.ops, self._times
        producers, readers = self._body.producers(), self._body.consumers()
        for op in ops:
            stage = op.settings.stage or 0
            if isinstance(op, HostLoad) and op.output in readers:
                stage = min(reader.settings.stage or 0 for reader in readers[op.output])
            earlier = [*(producers[x] for x in op.inputs if x in producers), *op.after]
            ready = max((times[each] for each in earlier), default=0)
            is_forward = op.settings.section is Section.FORWARD and ready <= stage
            times[op] = stage if is_forward else max(ready, 2 * self._last - stage)
            if op.settings.section is Section.FORWARD and stage < ready <= self._last:
                times[op] = ready
        # A total is loaded only when its term is ready, and so at the time of its store.
        stored = {op.buffer for op in ops if isinstance(op, RemoteStore)}
        for op in ops:
            if isinstance(op, RemoteLoad) and op.buffer in stored and op.output in readers:
                times[op] = min(times[reader] for reader in readers[op.output])

    def _repeat_cheap_ops(self) -> None:
        """Views, and what is made of weights alone, are made again instead of being stashed."""
        times, fixed = self._times, set(self._loop.parameters.captured)
        for op in self._body.ops:
            if (
                not op.resources
                and not op.has(Trait.COLLECTIVE)
                and all(x in fixed or x.is_constant for x in op.inputs)
            ):
                fixed.update(op.outputs)

        def is_cheap(op: Op, reader: Op) -> bool:
            if is_free(op) or fixed.isdisjoint(op.outputs):
                return is_free(op)
            same_stage = self._stage(times[op]) == self._stage(times[reader])
            return same_stage or op.has(Trait.ELEMENTWISE)

        def adopt(copy: Op, _: Op, reader: Op) -> None:
            times[copy] = times[reader]

        repeat_for_readers(self._body, times.__getitem__, is_cheap, adopt)

    def _settle_carried(self) -> None:
        """Have each carried value made by an op, at a time when nothing has read it yet."""
        body, times = self._body, self._times
        producers, readers = body.producers(), body.consumers()
        e = Emitter(body)
        for index, (old, new) in enumerate(self._loop.carries(body)):
            first = min(readers.get(old, ()), key=times.__getitem__, default=None)
            if new not in producers:
                copy = e.emit("identity", [new])
                times[copy], body.outputs[index] = times[first] if first else 0, copy.output
                readers.setdefault(new, []).append(copy)
                continue
            # The terms of a running sum can all be added when the last is ready.
            time, chain, x = times[producers[new]], [], old
            while x is not new and len(readers.get(x, ())) == 1 and len(readers[x][0].outputs) == 1:
                chain.append(readers[x][0])
                x = chain[-1].output
            if x is new:
                times.update(dict.fromkeys(chain, time))
        producers = body.producers()
        for old, new in self._loop.carries(body):
            for reader in readers.get(old, ()):
                if times[reader] < times[producers[new]]:
                    raise GraphError(self._recurrence(old, reader, producers[new]))

    def _recurrence(self, old: Tensor, reader: Op, writer: Op) -> str:
        read, written = (self._label(self._times[op]).name for op in (reader, writer))
        return (
            f"Cannot pipeline: {old.name or 'a variable'} changes with every micro-batch. "
            f"{reader} reads it in {read}, but {writer} makes its next value later, in {written}, "
            "when the next micro-batch has already started. Read and write it in one stage."
        )

    def _require_ordered_effects(self) -> None:
        """Stages work on different micro-batches, so they cannot share what changes."""
        users: dict[object, Op] = {}
        transfers = (op for op in ops_inside(self._loop) if isinstance(op, Transfer))
        changing = {op.buffer for op in transfers if not isinstance(op, RemoteLoad)}
        for op in self._body.ops:
            for buffer in op.resources & changing:
                other = users.setdefault(buffer, op)
                if self._times[other] != self._times[op]:
                    raise GraphError(
                        f"Cannot pipeline: {other} and {op} use the buffer {buffer} in different "
                        "stages, which work on different micro-batches. Use it in one."
                    )
