"""Describing each IPU's memory, and the steps of the program with what is live at each."""

import heapq
from collections.abc import Mapping

import numpy as np

from ipusim._report.parts import IpuReport, Lifetime, LiveTensor, MemoryUse, StepRow
from ipusim._report.purposes import PLAN
from ipusim._report.tensors import Lodgers, Run, Tenancy, live_tensor, resident_naming
from ipusim._report.timeline import name_of
from ipusim.lowering.tiles.walk import TileProgram
from ipusim.lowering.tiles.walk.liveness import held_on_tile, needed_by_step, peak_stash_bytes
from ipusim.lowering.tiles.walk.memory import Memory, Peak, find_peak
from ipusim.lowering.tiles.walk.routine import Place, Routine, Step, seen_from
from ipusim.lowering.tiles.walk.timing import Schedule

# Past this many rows, only the first run of a subgraph shows the steps inside it.
_MOST_STEPS = 20_000
_MOST_TENSORS = 25


def describe_ipus(
    tiles: TileProgram, schedules: dict[Routine, Schedule], busy: Mapping[Place, int]
) -> tuple[tuple[StepRow, ...], tuple[IpuReport, ...]]:
    ipus = range(tiles.machine.ipus)
    memories = [[tiles.memory[place] for place in tiles.machine.places(ipu)] for ipu in ipus]
    fullest = [max(sets, key=lambda memory: memory.total.max()) for sets in memories]
    watched = [(memory, int(memory.total.argmax())) for memory in fullest]
    peaks = [find_peak(tiles.main, memory.place, tile) for memory, tile in watched]
    table = _StepTable(tiles, schedules, watched, peaks)

    reports = []
    for ipu, sets, memory, peak in zip(ipus, memories, fullest, peaks, strict=True):
        totals = np.concatenate([each.total for each in sets])
        reports.append(
            IpuReport(
                index=ipu,
                tile_bytes=tuple(totals.tolist()),
                always_live_bytes=tuple(np.concatenate([m.resident for m in sets]).tolist()),
                fullest_tile=int(totals.argmax()),
                peak_step=table.peak_rows[ipu],
                peak_op=_describe_step(peak),
                memory=_uses(sets, int(totals.argmax())),
                live_tensors=_largest(table.tenants[ipu], table.peak_rows[ipu], memory, peak),
                stash_bytes=peak_stash_bytes(tiles.routines, ipu),
                busy_cycles=busy[Place(ipu)],
                tensors=tuple(table.tenants[ipu].tensors),
                lifetimes=tuple(table.tenants[ipu].lifetimes),
            )
        )
    return tuple(table.rows), tuple(reports)


def _describe_step(peak: Peak) -> str:
    if peak.step is None:
        return "the start"
    source = str(peak.origin)
    return f"{name_of(peak.step)} at {source}" if source else name_of(peak.step)


def _uses(sets: list[Memory], tile: int) -> tuple[MemoryUse, ...]:
    tables = [memory.always_live | {"temporary": memory.temporary} for memory in sets]
    uses = []
    for category in dict.fromkeys(name for table in tables for name in table):
        parts = [table.get(category, 0 * table["temporary"]) for table in tables]
        amounts = np.concatenate(parts)
        if amounts.any():
            figures = (amounts[tile], amounts.max(), amounts.sum())
            uses.append(MemoryUse(category, *map(int, figures)))
    return tuple(sorted(uses, key=lambda use: -use.on_fullest_tile))


class _Tenants:
    """The tensors of one watched tile, each listed once however often it is made."""

    def __init__(self) -> None:
        self.tensors: dict[LiveTensor, int] = {}
        self.lifetimes: list[Lifetime] = []

    def add(self, tensor: LiveTensor, first: int, last: int) -> None:
        number = self.tensors.setdefault(tensor, len(self.tensors))
        self.lifetimes.append(Lifetime(number, first, last))


def _largest(tenants: _Tenants, row: int, memory: Memory, peak: Peak) -> tuple[LiveTensor, ...]:
    known = list(tenants.tensors)
    live = [known[number] for number, first, last in tenants.lifetimes if first <= row <= last]
    tensors = heapq.nlargest(_MOST_TENSORS, live, key=lambda tensor: tensor.tile_bytes)
    if peak.step and peak.working_bytes:
        name, source = f"working memory of {name_of(peak.step)}", str(peak.origin)
        needed = np.broadcast_to(peak.step.plan.temporary_bytes, memory.temporary.shape)
        sizes = (peak.working_bytes, int(needed.sum()))
        tensors.append(LiveTensor(name, "", "temporary", source, *sizes, purpose=PLAN))
    return tuple(sorted((t for t in tensors if t.tile_bytes), key=lambda t: -t.tile_bytes))


class _StepTable:
    """The program's steps with subgraphs opened, and the bytes on each IPU's watched tile."""

    def __init__(
        self,
        tiles: TileProgram,
        schedules: dict[Routine, Schedule],
        watched: list[tuple[Memory, int]],
        peaks: list[Peak],
    ) -> None:
        self.rows: list[StepRow] = []
        self.peak_rows = [0] * len(peaks)
        self._schedules, self._watched, self._peaks = schedules, watched, peaks
        self._held: dict[Routine, dict[int, list[int]]] = {}  # by IPU and step
        resident = [int(memory.resident[tile]) for memory, tile in watched]
        self.tenants = [_Tenants() for _ in watched]
        self._tenancies: dict[tuple[Lodgers, int], list[Tenancy]] = {}
        self._lodgers: dict[Routine, Lodgers] = {}
        for routine in tiles.routines:
            self._lodgers[routine] = Lodgers(routine, self._lodgers)
        every = [each for memory in tiles.memory.values() for each in memory.residents]
        names = {storage: resident_naming(storage, category) for storage, category in every}
        run = Run(self._lodgers[tiles.main], names)
        self._add(run, None, 0, 0, resident, list(range(len(peaks))))
        for tenants, (memory, tile) in zip(self.tenants, watched, strict=True):
            for storage, category in memory.residents:
                if storage.bytes_on(tile):
                    tensor = live_tensor(names[storage], storage, category, tile)
                    tenants.add(tensor, 0, max(0, len(self.rows) - 1))

    def _add(
        self,
        run: Run,
        caller: Step | None,
        depth: int,
        start: int,
        held: list[int],
        toward: list[int],
        is_timed: bool = True,
    ) -> None:
        """`toward` lists the IPUs whose peak lies inside this run of the routine. A branch that
        is not timed shows only for such a peak, and its steps take no time."""
        routine = run.lodgers.routine
        if routine not in self._held:
            self._held[routine] = {
                ipu: held_on_tile(routine, memory.place, tile).tolist()
                for ipu, (memory, tile) in enumerate(self._watched)
                if memory.place in routine.peaks
            }
        own = self._held[routine]
        times = self._schedules[routine]
        peaking: dict[int, list[int]] = {}
        for ipu in toward:
            if self._peaks[ipu].path[depth:] and self._peaks[ipu].path[depth][0] is routine:
                peaking.setdefault(self._peaks[ipu].path[depth][1], []).append(ipu)

        def live(ipu: int, index: int) -> int:
            return held[ipu] + (own[ipu][index] if ipu in own else 0)

        starts = []  # the row of each step
        for index, step in enumerate(routine.steps):
            starts.append(len(self.rows))
            ipu, begin = step.place.ipu, int(start + times.starts[index]) if is_timed else start
            memory, tile = self._watched[ipu]
            here = peaking.get(index, [])
            for peaked in here:
                self.peak_rows[peaked] = len(self.rows)
            opened = [
                (callee, runs)
                for callee, runs in step.callees
                if here or callee not in self._held or len(self.rows) < _MOST_STEPS
            ]
            needed = 0 if opened else needed_by_step(step, memory.place, tile)
            self.rows.append(
                StepRow(
                    name_of(step),
                    str(seen_from(caller, step.origin)),
                    depth,
                    ipu,
                    (step.clock or step.place).tile_set,
                    begin,
                    int(times.ends[index] - times.starts[index]) if is_timed else 0,
                    live(ipu, index) + needed,
                )
            )
            for callee, runs in opened:
                if runs or here:
                    is_run = is_timed and runs > 0
                    around = held.copy()
                    for each in {place.ipu for place in callee.peaks}:
                        around[each] = live(each, index)
                    inside = Run(self._lodgers[callee], outer=run, step=step)
                    self._add(inside, step, depth + 1, begin, around, here, is_run)
                    begin += self._schedules[callee].cycles * runs if is_run else 0
        starts.append(len(self.rows))
        for ipu in own:
            self._add_tenants(run, ipu, starts)

    def _add_tenants(self, run: Run, ipu: int, starts: list[int]) -> None:
        memory, tile = self._watched[ipu]
        if (key := (run.lodgers, ipu)) not in self._tenancies:
            buffers = run.lodgers.routine.temporaries_at[memory.place]
            here = (buffer for buffer in buffers if buffer.bytes_on(tile))
            self._tenancies[key] = [each for x in here for each in run.lodgers.tenancies(x)]
        for storage, first, last in self._tenancies[key]:
            category = "stash" if storage.root.is_stash else "temporary"
            tensor = live_tensor(run.naming(storage), storage, category, tile)
            self.tenants[ipu].add(tensor, starts[first], starts[last + 1] - 1)
