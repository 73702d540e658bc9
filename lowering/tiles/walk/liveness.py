"""Which storage is live at each step of a routine, and so how many bytes each tile needs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from ipusim.ir.ops.control import Call
from ipusim.lowering.tiles.mapping import Ints
from ipusim.lowering.tiles.walk.routine import Place, Routine, Step, Storage

# A variable or a carried value, and the storage of the value that it takes next.
WriteBack = tuple[Storage, Storage]


class Spreader:
    """Starts each small tensor on the tile after the one before it, so that they do not pile up.

    Only memory is affected. Costs are planned with every tensor starting at tile 0.
    """

    def __init__(self) -> None:
        self._next: dict[Place | None, int] = defaultdict(int)

    def spread(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            layout = storage.layout
            if not layout or layout.placement or layout.offset or 2 * layout.blocks > layout.tiles:
                continue
            start = self._next[storage.place]
            storage.shift = start if start + layout.blocks <= layout.tiles else 0
            self._next[storage.place] = storage.shift + layout.blocks


def find_lifetimes(
    routine: Routine, kept: Iterable[Storage], write_backs: Sequence[WriteBack]
) -> None:
    """Set `routine.temporaries`. What is `kept` lives to the routine's end."""
    steps, end = routine.steps, len(routine.steps)
    last: dict[Storage, int] = {}
    owned: dict[Storage, None] = {}
    for index, step in enumerate(steps):
        last.update(dict.fromkeys(step.reads, index))
        for born, storages in ((index, step.makes), (index + 1, step.receives)):
            for storage in storages:
                storage.first, owned[storage], last[storage] = born, None, index
    last_read = dict(last)
    kept = set(kept)
    last.update(dict.fromkeys([*kept, *(new for _, new in write_backs)], end))

    homes = {home for home, _ in write_backs}
    for index, step in enumerate(steps):
        for new, old, ordered in step.reuses:
            root = old.root
            writable = root in owned or root in homes or (ordered and not root.tensor.is_constant)
            alike = root.place == new.place and root.nbytes >= new.nbytes
            if writable and alike and last[root] == index and new.reuses is None:
                new.reuses = root
                root.is_stash |= new.is_stash
                last[root], last_read[root] = max(last[new], index + 1), last_read[new]

    # A next value moves into its home as soon as nothing needs what was there.
    for home, new in write_backs:
        root = new.root
        if root in owned:
            vacated = last_read.get(home, -1)
            if root.nbytes <= home.nbytes and root.place == home.place:
                last[root] = min(last[root], vacated)
            elif root not in kept:
                last[root] = min(last[root], max(vacated, last_read[root]))

    for storage in (*owned, *(parameter.storage for parameter in routine.parameters)):
        storage.last = last.get(storage, -1)
    routine.temporaries = [storage for storage in owned if storage.reuses is None]


def hand_over_arguments(routines: list[Routine]) -> None:
    """Let a callee free an argument after its last use, if no caller reads it afterwards."""
    calls: dict[Routine, list[list[Storage | None]]] = defaultdict(list)
    for routine in reversed(routines):
        for parameter, *arguments in zip(routine.parameters, *calls[routine], strict=True):
            inner = parameter.storage
            fitting = [
                x for x in arguments if x and (x.nbytes, x.place) == (inner.nbytes, inner.place)
            ]
            if (
                fitting
                and len(fitting) == len(arguments)
                and inner.layout
                and not inner.layout.view_of
            ):
                routine.temporaries.append(inner)
                for argument in fitting:
                    argument.last -= 1
                    inner.is_stash |= argument.is_stash

        own = set(routine.temporaries)
        for index, step in enumerate(routine.steps):
            for callee, _ in step.callees:
                dying: list[Storage | None] = [None] * len(callee.parameters)
                if isinstance(step.op, Call):
                    uses = Counter(storage.root for storage in step.reads)
                    roots = (storage.root for storage in step.reads)
                    dying = [
                        x if x in own and x.last == index and uses[x] == 1 else None for x in roots
                    ]
                calls[callee].append(dying)
    for routine in routines:
        end = len(routine.steps) - 1
        for storage in routine.temporaries:
            storage.last = min(storage.last, end)
        routine.temporaries = [s for s in routine.temporaries if s.first <= s.last and s.nbytes]


def find_peaks(routine: Routine, tiles: Callable[[Place], int]) -> None:
    """Set `routine.peaks`, and say which temporaries and steps belong to each place."""
    live: dict[Place, Ints] = {}
    peaks = routine.peaks

    def on(place: Place | None) -> Ints:
        assert place is not None
        if place not in live:
            live[place], peaks[place] = np.zeros((2, tiles(place)), dtype=np.int64)
            routine.temporaries_at[place], routine.steps_at[place] = [], []
        return live[place]

    born, freed = defaultdict(list), defaultdict(list)
    for storage in routine.temporaries:
        born[storage.first].append(storage)
        freed[storage.last].append(storage)
    for index, step in enumerate(routine.steps):
        grown = {step.place}
        for storage in born.get(index, ()):
            storage.add_to(on(storage.place))
            grown.add(storage.place)  # type: ignore[arg-type]
        for place in grown:
            now = on(place) + step.plan.temporary_bytes if place == step.place else live[place]
            np.maximum(peaks[place], now, out=peaks[place])
        for callee, _ in step.callees:
            for place, inner in callee.peaks.items():
                now = on(place) + inner
                np.maximum(peaks[place], now, out=peaks[place])
        for storage in freed.get(index, ()):
            storage.add_to(on(storage.place), -1)
        for place in {step.place}.union(*(callee.peaks for callee, _ in step.callees)):
            routine.steps_at[place].append(index)
    for storage in routine.temporaries:
        routine.temporaries_at[storage.place].append(storage)  # type: ignore[index]


def held_on_tile(routine: Routine, place: Place, tile: int) -> Ints:
    """The bytes of the routine's own storage on one tile, at each step."""
    here = routine.temporaries_at.get(place, [])
    return _running_total(routine, here, [storage.bytes_on(tile) for storage in here])


def needed_by_step(step: Step, place: Place, tile: int) -> int:
    """The bytes that a step needs on one tile besides the routine's storage."""
    needed = step.plan.temporary_bytes if step.place == place else 0
    own = int(needed[tile] if isinstance(needed, np.ndarray) and needed.ndim else needed)
    if not step.callees:
        return own
    return max([own, *(int(c.peaks[place][tile]) for c, _ in step.callees if place in c.peaks)])


def peak_stash_bytes(routines: Collection[Routine], ipu: int) -> int:
    """The most bytes that a pipeline's stashes take on an IPU. Callees come before callers."""
    peaks: dict[Routine, int] = {}
    for routine in routines:
        if not (places := [place for place in routine.peaks if place.ipu == ipu]):
            continue
        stashes = [s for place in places for s in routine.temporaries_at[place] if s.is_stash]
        held = _running_total(routine, stashes, [stash.nbytes for stash in stashes])
        for index in {index for place in places for index in routine.steps_at[place]}:
            if callees := routine.steps[index].callees:
                held[index] += max(peaks.get(callee, 0) for callee, _ in callees)
        peaks[routine] = int(held.max(initial=0))
    return max(peaks.values(), default=0)


def _running_total(routine: Routine, storages: list[Storage], amounts: list[int]) -> Ints:
    changes = np.zeros(len(routine.steps) + 1, dtype=np.int64)
    if storages:
        np.add.at(changes, [storage.first for storage in storages], amounts)
        np.subtract.at(changes, [storage.last + 1 for storage in storages], amounts)
    return np.cumsum(changes[:-1])
