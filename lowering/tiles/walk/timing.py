"""When each step runs. Every set of tiles runs its own steps in order, and waits only for data.

A step with subgraphs starts and ends on all of their clocks together, and so does a loop's trip.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from ipusim.ir.ops.exchange import RemoteLoad, RemoteStore
from ipusim.ir.ports import Buffer
from ipusim.lowering.tiles.walk.routine import Place, Routine, Step


@dataclass(frozen=True)
class Schedule:
    """One run of a routine, in cycles from its start."""

    starts: list[int]
    ends: list[int]
    critical: list[int]  # the chain of steps that leaves no gap from the start to the end

    @property
    def cycles(self) -> int:
        return self.ends[self.critical[-1]] if self.critical else 0


def clocks_of(step: Step) -> Iterable[Place]:
    if not step.callees:
        return (step.clock or step.place,)
    clocks = {clock: None for callee, _ in step.callees for clock in callee.clocks}
    return clocks or (step.place,)


def buffers_of(step: Step) -> Iterable[Buffer]:
    """The buffers in streaming memory that a step touches, through which IPUs may pass data."""
    if step.callees:
        return {buffer: None for callee, _ in step.callees for buffer in callee.buffers}
    return (step.op.buffer,) if isinstance(step.op, RemoteLoad | RemoteStore) else ()


def schedule(
    routines: Iterable[Routine], duration: Callable[[Step], int]
) -> dict[Routine, Schedule]:
    """Time each routine. Callees come before their callers."""
    schedules: dict[Routine, Schedule] = {}
    for routine in routines:
        starts: list[int] = []
        ends: list[int] = []
        waited_for: list[int] = []
        last_step: dict[Hashable, int] = {}  # on each clock and buffer, and the maker of storage
        for index, step in enumerate(routine.steps):
            held = [*clocks_of(step), *buffers_of(step)]
            start, cause = 0, -1
            for needed in (*held, *step.reads):
                earlier = last_step.get(needed)
                if earlier is not None and (cause < 0 or ends[earlier] > start):
                    start, cause = ends[earlier], earlier
            inner = sum(schedules[callee].cycles * runs for callee, runs in step.callees)
            starts.append(start)
            ends.append(start + duration(step) + inner)
            waited_for.append(cause)
            for touched in (*held, *step.makes, *step.receives):
                last_step[touched] = index
        critical = []
        index = max(reversed(range(len(ends))), key=ends.__getitem__, default=-1)
        while index >= 0:
            critical.append(index)
            index = waited_for[index]
        schedules[routine] = Schedule(starts, ends, critical[::-1])
    return schedules


def count_runs(routines: list[Routine]) -> dict[Routine, int]:
    """How often each routine runs when the last runs once."""
    runs = dict.fromkeys(routines, 0)
    runs[routines[-1]] = 1
    for routine in reversed(routines):
        for step in routine.steps:
            for callee, times in step.callees:
                runs[callee] += runs[routine] * times
    return runs
