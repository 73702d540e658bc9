"""Gives the buffers of one tile addresses, to find the bytes that are lost between them.

From the bottom, a tile holds code, the stack, and whatever else is always live. Temporary buffers
share the rest, each at one address for as long as it lives.
"""

from typing import NamedTuple

import numpy as np

from ipusim.lowering.tiles.mapping import VECTOR_BYTES, ceil_div
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk.liveness import held_on_tile, needed_by_step
from ipusim.lowering.tiles.walk.routine import Place, Routine

# Only this many of the largest are given addresses. The others are taken to fill the holes.
_MOST_BUFFERS = 400


class Buffer(NamedTuple):
    nbytes: int
    first: int
    last: int
    is_interleaved: bool = False  # as the partials of the matrix unit have to be


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, VECTOR_BYTES) * VECTOR_BYTES


def top_address(buffers: list[Buffer], base: int, target: Target) -> int:
    """Where the highest buffer ends, if they start at `base`."""
    large = sorted(buffers, reverse=True)[:_MOST_BUFFERS]
    least = base + _most_live(buffers)

    def packed(floor: int) -> int:
        by_size = _first_fit(large, base, floor)
        if by_size <= least:
            return least
        by_life = sorted(large, key=lambda buffer: buffer.first - buffer.last)
        return max(least, min(by_size, _first_fit(by_life, base, floor)))

    # The free space below interleaved memory is no loss, unless the tile is too full to leave it.
    top = packed(0)
    partials = max((each.nbytes for each in large if each.is_interleaved), default=0)
    could_lift = max(top, target.plain_bytes) + partials <= target.bytes_per_tile
    if could_lift or top > target.bytes_per_tile:
        return top
    lifted = packed(target.plain_bytes)
    return lifted if lifted > target.bytes_per_tile else top


def _most_live(buffers: list[Buffer]) -> int:
    changes = np.zeros(2 + max((each.last for each in buffers), default=0), np.int64)
    for nbytes, first, last, _ in buffers:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return int(changes.cumsum().max())


def _first_fit(buffers: list[Buffer], base: int, floor: int) -> int:
    """Each in turn takes the lowest free address. Interleaved memory starts at `floor`."""
    sizes, firsts, lasts, _ = np.array(buffers, np.int64).reshape(-1, 4).T
    starts = np.zeros_like(sizes)
    for index, (nbytes, first, last, is_interleaved) in enumerate(buffers):
        (rivals,) = ((firsts[:index] <= last) & (lasts[:index] >= first)).nonzero()
        rivals = rivals[starts[rivals].argsort()]
        lowest = max(base, floor) if is_interleaved else base
        taken = starts[rivals]
        free_from = np.maximum.accumulate(np.concatenate(([lowest], taken + sizes[rivals])))
        (roomy,) = (taken - free_from[:-1] >= nbytes).nonzero()
        starts[index] = free_from[roomy[0] if len(roomy) else -1]
    return int((starts + sizes).max(initial=base))


def buffers_on(main: Routine, place: Place, tile: int) -> list[Buffer]:
    """The temporary buffers of a whole program. Each routine counts at its fullest call."""
    found: list[Buffer] = []
    opened: set[Routine] = set()

    def add(routine: Routine, start: int) -> int:
        """Each step takes one moment, after those of the callees that it opens."""
        held, steps = held_on_tile(routine, place, tile), routine.steps
        here = routine.steps_at.get(place, [])
        calls = sorted((i for i in here if steps[i].callees), key=held.__getitem__)
        fullest = {callee: index for index in calls for callee, _ in steps[index].callees}
        moments, inside = np.ones(len(steps) + 1, np.int64), 0
        moments[0] = start
        for index in here:
            step, now = steps[index], start + index + inside
            for callee, _ in step.callees:
                if fullest[callee] == index and place in callee.peaks and callee not in opened:
                    opened.add(callee)
                    now = add(callee, now)
            moments[index + 1] += now - (start + index + inside)
            inside = now - start - index
            if not step.callees and (working := needed_by_step(step, place, tile)):
                partials = min(working, step.plan.interleaved_bytes)
                found.append(Buffer(aligned(partials), now, now, True))
                found.append(Buffer(aligned(working - partials), now, now))
        begins = moments.cumsum()
        for x in routine.temporaries_at.get(place, ()):
            if nbytes := x.bytes_on(tile):
                found.append(
                    Buffer(aligned(nbytes), int(begins[x.first]), int(begins[x.last + 1]) - 1)
                )
        return int(begins[-1])

    add(main, 0)
    return [buffer for buffer in found if buffer.nbytes]
