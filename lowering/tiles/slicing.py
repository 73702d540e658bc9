"""Gather and scatter: looking rows up in a table, and combining updates into its rows."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.contraction.kernels import reduction_cycles
from ipusim.lowering.tiles.mapping import (
    VECTOR_BYTES,
    Layout,
    ceil_div,
    linear_layout,
    on_tiles,
    vector_width,
)
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.phases import ATOM_BYTES, compute_phase, exchange_phase, loop_cycles
from ipusim.lowering.tiles.splits import candidate_splits, spread
from ipusim.lowering.tiles.targets import Target

_INDEX_BYTES = 4
_SERIAL_STEPS = (1, 2, 4, 8, 16, 64, 256, 4096)
_MOST_CANDIDATES = 15_000


@dataclass(frozen=True)
class Lookup:
    """`groups` tables of `rows` x `features`, each read or updated at `lookups` indices."""

    groups: int
    rows: int
    features: int
    lookups: int
    itemsize: int
    # None for a gather. For a scatter, how an update is combined: "set", "add", "max" and so on.
    combine: str | None = None
    sorted_indices: bool = False
    # Adding to a table that exists, as an embedding's update does. It stays where it lies, and
    # since a few rows take most updates, one worker is taken to get them all.
    is_embedding_update: bool = False


@dataclass(frozen=True)
class SlicePlan:
    """How a gather or scatter is cut over tiles and over time.

    Splitting rows sends every index to each part; splitting lookups gives each part its own copy
    of the table. Features are split in grains of one vector.
    """

    problem: Lookup
    group_split: int
    row_split: int
    feature_split: int
    lookup_split: int
    serial_lookups: int

    @property
    def feature_grain(self) -> int:
        return vector_width(self.problem.itemsize)

    @property
    def tiles_used(self) -> int:
        return self.group_split * self.row_split * self.feature_split * self.lookup_split

    def table_layout(self, target: Target) -> Layout:
        """Of a table of shape (groups, rows, features)."""
        problem = self.problem
        return spread(
            (problem.groups, problem.rows, problem.features),
            (self.group_split, self.row_split, self.feature_split),
            (1, 1, self.feature_grain),
            self.lookup_split,
            problem.itemsize,
            target,
        )


@functools.lru_cache(maxsize=4096)
def plan_lookup(problem: Lookup, target: Target, proportion: float) -> SlicePlan:
    """The fastest plan within the memory limit or, if there is none, the fastest of all."""
    grains = ceil_div(problem.features, vector_width(problem.itemsize))
    # Copies of a table cannot be merged once rows have been overwritten. An embedding is planned
    # for least memory, and so not copied if it is larger than its updates.
    is_large = problem.is_embedding_update and problem.rows > problem.lookups
    lookups = 1 if problem.combine == "set" or is_large else problem.lookups
    sizes = (problem.groups, ceil_div(problem.rows, 2), grains, lookups)
    splits = candidate_splits(sizes, target.tiles, _MOST_CANDIDATES)
    found, uniform = [], dataclasses.replace(problem, is_embedding_update=False)
    for steps in (steps for steps in _SERIAL_STEPS if steps <= problem.lookups):
        work = _TileWork(uniform, splits, steps, target)
        cycles = steps * work.estimate()
        over = work.temporary_bytes > proportion * target.bytes_per_tile
        best = int(np.where(over, np.inf, cycles).argmin() if not over.all() else cycles.argmin())
        found.append((bool(over[best]), cycles[best], steps, best))
        if not over[cycles.argmin()]:
            break
    *_, steps, best = min(found)
    group_split, row_split, feature_split, lookup_split = (int(split[best]) for split in splits)
    return SlicePlan(problem, group_split, row_split, feature_split, lookup_split, steps)


def lookup_cost(plan: SlicePlan, target: Target) -> OpPlan:
    """The cost of a plan whose table is in `plan.table_layout`."""
    problem, tiles = plan.problem, plan.tiles_used
    splits = (plan.group_split, plan.row_split, plan.feature_split, plan.lookup_split)
    work = _TileWork(problem, splits, plan.serial_lookups, target)
    name = f"{'gather' if problem.combine is None else problem.combine}_rows_{problem.itemsize}"
    step = exchange_phase(work.first_bytes, tiles, target, messages=4)
    step = step.then(compute_phase(name, work.first_cycles, tiles, target))
    if work.has_second_stage:
        step = step.then(exchange_phase(work.second_bytes, tiles, target, messages=4))
        step = step.then(compute_phase(f"{name}_merge", work.second_cycles, tiles, target))

    # What follows is left out of PopLibs' own estimate, and so plays no part in the choice.
    if problem.combine is None:
        size = problem.groups * problem.lookups * problem.features
        moved = linear_layout((size,), f"V{problem.itemsize}", target)
        cycles = constants.GATHER_START_CYCLES
        cycles += constants.GATHER_WORD_CYCLES * moved.max_bytes / VECTOR_BYTES
        cycles += constants.GATHER_SECOND_STAGE_CYCLES * work.has_second_stage
    else:
        cycles = constants.SCATTER_START_CYCLES
    total = step.repeated(plan.serial_lookups).then(compute_phase("copy", cycles, tiles, target))
    return total.replace(
        temporary_bytes=on_tiles(tiles, int(work.temporary_bytes), target), detail=plan
    )


class _TileWork:
    """What the busiest tile does in one serial step. The splits may be arrays of candidates."""

    def __init__(self, problem: Lookup, splits: Sequence[Any], steps: int, target: Target) -> None:
        group_split, row_split, feature_split, lookup_split = splits
        self.problem, self.target = problem, target
        grain = vector_width(problem.itemsize)
        self.groups = ceil_div(problem.groups, group_split) * 1.0
        self.rows = ceil_div(problem.rows, row_split)
        self.lookups = ceil_div(problem.lookups, lookup_split * steps)
        features = ceil_div(ceil_div(problem.features, grain), feature_split) * grain
        self.features = np.minimum(features, problem.features)
        row_bytes = self.groups * self.features * problem.itemsize
        self.index_bytes = self.groups * self.lookups * _INDEX_BYTES
        self.table_bytes, self.slice_bytes = self.rows * row_bytes, self.lookups * row_bytes
        if problem.combine is None:
            self._gather(row_split, lookup_split)
        else:
            self._scatter(lookup_split)

    def estimate(self) -> Any:
        rate, sync = self.target.exchange_bytes_per_cycle, self.target.sync_cycles
        second = sync + self.second_bytes / rate + self.second_cycles
        return self.assumed_bytes / rate + self.first_cycles + second * self.has_second_stage

    def _gather(self, row_split: Any, lookup_split: Any) -> None:
        """Slice candidates out of each part of the rows, then choose among the candidates."""
        self.first_bytes = self.index_bytes + self.table_bytes * (lookup_split > 1)
        # PopLibs' estimate allows for fetching the table even where it will be in place.
        self.assumed_bytes = self.index_bytes + self.table_bytes
        self.first_cycles = self._slice_cycles(self.lookups, self.rows / self.problem.rows)
        self.has_second_stage = row_split > 1
        chosen = ceil_div(self.lookups, row_split)
        self.second_bytes = self.slice_bytes / self.lookups * chosen * row_split
        self.second_cycles = self._slice_cycles(chosen, 1.0)
        candidates = (self.slice_bytes + self.second_bytes) * self.has_second_stage
        self.temporary_bytes = np.maximum(self.first_bytes + self.slice_bytes, candidates)

    def _scatter(self, lookup_split: Any) -> None:
        """Update a copy of the table for each part of the lookups, then merge the copies."""
        target, itemsize = self.target, self.problem.itemsize
        self.has_second_stage = lookup_split > 1
        self.first_bytes = self.assumed_bytes = self.index_bytes + self.slice_bytes
        elements = self.table_bytes / itemsize
        self.first_cycles = self._update_cycles()
        if self.problem.combine != "set":
            is_new = self.has_second_stage | (not self.problem.is_embedding_update)
            new_bytes = self.table_bytes * is_new
            self.first_cycles += constants.SCATTER_WORD_CYCLES * new_bytes / VECTOR_BYTES
        merged = np.ceil(elements / lookup_split)
        self.second_bytes = merged * lookup_split * itemsize
        self.second_cycles = reduction_cycles(merged, lookup_split, itemsize, target)
        self.second_cycles += loop_cycles(merged, 3, vector_width(itemsize), target)
        copies = self.table_bytes * self.has_second_stage
        self.temporary_bytes = copies + np.maximum(self.first_bytes, copies)

    def _slice_cycles(self, lookups: Any, hit_rate: Any) -> Any:
        """Workers share the indices."""
        each = ceil_div(lookups, self.target.workers)
        hits = np.ceil(each * hit_rate)
        if self.problem.itemsize == 1:
            copy = 3 * ceil_div(self.features, 4)
        else:
            copy = 2 * ceil_div(self.features, 2)
        worker = hits * (19 + copy) + self._miss_cycles(each, hits, 8)
        return self.target.workers * (30 + self.groups * worker)

    def _update_cycles(self) -> Any:
        """Workers share the rows, so each of them looks at every index."""
        problem = self.problem
        hits = np.ceil(self.lookups * ceil_div(self.rows, self.target.workers) / problem.rows)
        if problem.is_embedding_update:
            hits = self.lookups
        row_bytes = self.features * problem.itemsize
        words = 3 * (row_bytes // ATOM_BYTES - 1)
        row = np.where(row_bytes % ATOM_BYTES, 20 * self.features, words)
        start = 11 if problem.itemsize >= 4 else 13
        worker = hits * (start + row) + self._miss_cycles(self.lookups, hits, 5)
        return self.target.workers * (37 + self.groups * worker)

    def _miss_cycles(self, indices: Any, hits: Any, each: int) -> Any:
        scan = each * (indices - hits)
        if not self.problem.sorted_indices:
            return scan
        return np.minimum(scan, 20 * math.log2(1 + self.problem.lookups))
