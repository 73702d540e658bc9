"""How long the fill and the flush take of a deep pipeline, which is kept as one loop."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from ipusim.ir.ops.control import DelayedCall, Loop
from ipusim.lowering.tiles.walk.routine import Routine, Step, Storage
from ipusim.lowering.tiles.walk.timing import Schedule, buffers_of, clocks_of

FILL_AND_FLUSH = "fill_and_flush"  # the kind of a step that stands for the wait


class _Work(NamedTuple):
    delay: int
    cycles: int
    held: list[Hashable]  # its clocks, and its buffers off the chip
    receives: list[Storage]  # from other IPUs, which sent them in the tick before
    sends: list[Storage]


def waiting_cycles(loop: Loop, body: Routine, schedules: Mapping[Routine, Schedule]) -> int:
    """What the loop takes beyond whole trips, timed as if its ramps were written out."""
    trips, ramp, times = loop.trips, loop.ramp, schedules[body]
    homes = {
        new.storage: old.storage
        for old, new in zip(loop.parts(body.parameters).carried, body.results, strict=False)
    }
    sent = [
        [homes[x] for x in (*step.makes, *step.receives) if x in homes and x.place != step.place]
        for step in body.steps
    ]
    awaited = set().union(*sent)
    work = [
        _Work(
            delay,
            times.ends[index] - times.starts[index],
            [*clocks_of(step), *buffers_of(step)],
            [x for x in step.reads if x in awaited],
            sent[index],
        )
        for index, (step, delay) in enumerate(zip(body.steps, _delays(body.steps), strict=True))
    ]

    def cycles(ticks: Iterable[int]) -> int:
        ends: dict[Hashable, int] = {}
        for tick in ticks:
            arrivals: dict[Storage, int] = {}
            for delay, duration, held, receives, sends in work:
                if 0 <= tick - delay < trips:
                    end = duration + max(ends.get(x, 0) for x in (*held, *receives))
                    ends.update(dict.fromkeys(held, end))
                    arrivals.update(dict.fromkeys(sends, end))
            ends.update(arrivals.items())
        return max(ends.values(), default=0)

    if trips <= ramp:
        return max(0, cycles(range(trips + ramp)) - trips * times.cycles)
    return max(0, cycles(range(ramp)) + cycles(range(trips, trips + ramp)) - ramp * times.cycles)


def _delays(steps: list[Step]) -> list[int]:
    """A copy has the delay of the call whose result it moves, or else of the next call."""
    following, delays = 0, []
    for step in reversed(steps):
        following = step.op.delay if isinstance(step.op, DelayedCall) else following
        delays.append(following)
    delays.reverse()
    makers: dict[Storage, int] = {}
    for index, step in enumerate(steps):
        if not step.callees:
            delays[index] = next((makers[x] for x in step.reads if x in makers), delays[index])
        makers.update(dict.fromkeys([*step.makes, *step.receives], delays[index]))
    return delays
