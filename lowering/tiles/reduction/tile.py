"""The plan of one tile in one stage: its regions become vertices in one or two compute sets."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ipusim.lowering.tiles.reduction import workers as sharing
from ipusim.lowering.tiles.reduction.operations import Kernel
from ipusim.lowering.tiles.reduction.regions import Region, Run
from ipusim.lowering.tiles.reduction.specialisations import (
    Group,
    Specialisation,
    group_into_vertices,
    specialise_rows,
    state_bytes,
)
from ipusim.lowering.tiles.reduction.vertex_cycles import vertex_cycles


class TileVertex(NamedTuple):
    """A vertex of step 0 reads the tile's partials; one of step 1 reads what step 0 left."""

    step: int
    worker: int
    specialisation: Specialisation
    regions: tuple[Region, ...]
    kernel: Kernel
    path: str
    cycles: int


class TilePlan(NamedTuple):
    """Results go to numbered slots: first the tile's `outputs`, then `scratch` between steps."""

    vertices: tuple[TileVertex, ...]
    outputs: int
    scratch: int
    # Worker cycles of the busiest worker in each step.
    busiest: tuple[int, int]
    state_bytes: int


@functools.lru_cache(maxsize=4096)
def plan_tile(regions: tuple[Region, ...], kernel: Kernel, workers: int) -> TilePlan:
    """Plan regions whose outputs fill the slots from 0 on."""
    for region in regions:
        region.check()
    tile = _Tile(kernel, workers, outputs=sum(region.width for region in regions))
    left = sharing.split_columns(regions, kernel, workers)
    left = [region.one_partial_a_row() if region.width == 1 else region for region in left]
    left = tile.take_large_inner_factors(left)
    left = tile.take_small_inner_factors(left)
    oversized = any(sharing.fewest_row_splits(region) > 1 for region in left)
    if not oversized:
        left = tile.take_awkward_widths(left)
    if left and (oversized or len(left) < tile.free_workers):
        tile.share_rows(left)
    elif left:
        for hand in sharing.deal_regions(left, kernel, max(1, tile.free_workers)):
            tile.add(0, hand, kernel, "single_stage")
    return tile.finish()


class _Tile:
    """A tile's plan in the making. Each `take_` method returns the regions that it left."""

    def __init__(self, kernel: Kernel, workers: int, outputs: int) -> None:
        self.kernel, self.first, self.second = kernel, kernel.first_half(), kernel.second_half()
        self.free_workers = workers
        self.outputs = self.slots = outputs
        self.vertices: list[TileVertex] = []
        self.loads = ([0] * workers, [0] * workers)

    def _claim(
        self, regions: list[Region], wanted: Callable[[Region], bool]
    ) -> tuple[list[Region], list[Region], int]:
        """The wanted regions, the rest, and each wanted one's workers once the rest have one."""
        taken, left = [r for r in regions if wanted(r)], [r for r in regions if not wanted(r)]
        return taken, left, max(1, (self.free_workers - len(left)) // max(1, len(taken)))

    def take_large_inner_factors(self, regions: list[Region]) -> list[Region]:
        """One row, AAAABBBB: each output is a reduction of its own over adjacent partials."""
        taken, left, workers = self._claim(regions, lambda r: r.inner > 1 and r.rows == 1)
        for region in taken:
            first = 0
            for width in sharing.split_outputs(region.width, workers):
                self.add_row(0, region.columns(first, width), self.kernel, "large_inner_factor")
                first += width
                self.occupy_worker()
        return left

    def take_small_inner_factors(self, regions: list[Region]) -> list[Region]:
        """Several rows, AABB AABB: fold the rows into one, and then each output's neighbours."""
        taken, left, workers = self._claim(regions, lambda r: r.inner > 1)
        for region in taken:
            width = region.width // sharing.column_splits(region, self.kernel, workers)
            for first in range(0, region.width, width):
                part, row = region.columns(first, width), width * region.inner
                scratch = self.allocate(row)
                folded = part._replace(output=scratch, width=row, inner=1)
                self.add(0, [folded], self.first, "small_inner_factor")
                rest = Region(part.output, width, (Run(scratch, 1, row),), region.inner)
                self.add_row(1, rest, self.second, "small_inner_factor")
                self.occupy_worker()
        return left

    def take_awkward_widths(self, regions: list[Region]) -> list[Region]:
        """Two or three columns, ABAB: treat a few rows as one row of whole vectors."""
        vector = self.kernel.source.vector
        taken, left, workers = self._claim(
            regions, lambda r: r.width in (2, 3) and r.width % vector != 0
        )
        for region in taken:
            fold = 2 if (vector, region.width) == (4, 2) else vector
            if _widens(region, fold * region.width):
                self._widen(region, fold, workers)
            else:
                left.append(region)
        return left

    def _widen(self, region: Region, fold: int, workers: int) -> None:
        wide, rows = fold * region.width, region.rows // fold
        parts = [region]
        if workers > 1 and rows > 4 * workers:
            shares = [rows // workers * fold] * workers
            shares[-1] += rows % workers * fold
            parts = region.split_rows(shares)
        scratch = self.allocate(wide * len(parts))
        for index, part in enumerate(parts):
            runs = tuple(run._replace(rows=run.rows // fold, stride=wide) for run in part.runs)
            widened = part._replace(output=scratch + index * wide, width=wide, runs=runs)
            self.add(0, [widened], self.first, "awkward_columns")
            self.occupy_worker()
        for column in range(region.width):
            run = Run(scratch + column, fold * len(parts), region.width)
            self.add(1, [Region(region.output + column, 1, (run,))], self.second, "awkward_columns")

    def share_rows(self, regions: list[Region]) -> None:
        """Give several workers the rows of one region, and combine their results afterwards."""
        splits = sharing.choose_row_splits(regions, self.kernel, self.free_workers)
        for region, workers in zip(regions, splits, strict=True):
            if workers == 1:
                self.add(0, [region], self.kernel, "single_stage")
                continue
            grain = self.kernel.source.vector if region.width == 1 else 1
            parts = region.split_rows(sharing.split_rows(region.rows, workers, grain))
            scratch = self.allocate(region.width * len(parts))
            for index, part in enumerate(parts):
                part = part._replace(output=scratch + index * region.width)
                self.add(0, [part], self.first, "split_rows")
            run = Run(scratch, len(parts), region.width)
            results = Region(region.output, region.width, (run,), regular=False)
            self.add(1, [results], self.second, "split_rows")

    def allocate(self, slots: int) -> int:
        self.slots += slots
        return self.slots - slots

    def occupy_worker(self) -> None:
        self.free_workers = max(0, self.free_workers - 1)

    def add(self, step: int, regions: Sequence[Region], kernel: Kernel, path: str) -> None:
        for group in group_into_vertices(regions, kernel):
            self._schedule(step, group, kernel, path)

    def add_row(self, step: int, region: Region, kernel: Kernel, path: str) -> None:
        self._schedule(step, (specialise_rows(region, kernel), (region,)), kernel, path)

    def _schedule(self, step: int, group: Group, kernel: Kernel, path: str) -> None:
        """The tile's supervisor hands each vertex to the first worker that comes free."""
        kind, regions = group
        loads, cycles = self.loads[step], vertex_cycles(kind, regions, kernel)
        worker = loads.index(min(loads))
        loads[worker] += cycles
        self.vertices.append(TileVertex(step, worker, kind, regions, kernel, path, cycles))

    def finish(self) -> TilePlan:
        state = sum(
            state_bytes(vertex.specialisation, sum(r.reductions for r in vertex.regions))
            for vertex in self.vertices
        )
        return TilePlan(
            vertices=tuple(sorted(self.vertices, key=lambda vertex: vertex.step)),
            outputs=self.outputs,
            scratch=self.slots - self.outputs,
            busiest=(max(self.loads[0]), max(self.loads[1])),
            state_bytes=state,
        )


def _widens(region: Region, wide: int) -> bool:
    """Whether the partials are unbroken stretches of whole wide rows."""
    if any(length % wide for _, length in region.pieces()):
        return False
    return not region.regular or region.runs[0].rows * region.width != wide
