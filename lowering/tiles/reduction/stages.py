"""The stages of a reduction across tiles: on the input, between partials, and into the output."""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipusim.lowering.tiles.mapping import Ints, Layout, ceil_div
from ipusim.lowering.tiles.reduction.holdings import Holdings, Spans
from ipusim.lowering.tiles.reduction.operations import Kernel
from ipusim.lowering.tiles.reduction.patterns import find_regions
from ipusim.lowering.tiles.reduction.regions import Region, Run
from ipusim.lowering.tiles.reduction.specialisations import WORD_BYTES
from ipusim.lowering.tiles.reduction.tile import TilePlan, plan_tile
from ipusim.lowering.tiles.targets import Target

# A group of rows is worth a tile of its own only with this many partials.
MIN_GROUP_ELEMENTS = 64
# These two bound the time that costing takes on awkward shapes. Running uses neither.
_MAX_KINDS_COSTED = 8
_MAX_REGIONS_COSTED = 96


class Loads(NamedTuple):
    """What a stage asks of each of its holders."""

    busiest: Ints  # Worker cycles: one column for each of the two steps.
    vertices: Ints  # Likewise in two columns.
    scratch: Ints
    state_bytes: Ints
    # The plans that these figures were taken from.
    plans: list[TilePlan]


class Stage(abc.ABC):
    """Each holder reduces the partials that it has, on its tile, to one for each column.

    Holders of one kind have the same work, which is planned once.
    """

    def __init__(
        self, phase: str, kernel: Kernel, workers: int, tiles: Ints, kinds: Ints, results: Spans
    ) -> None:
        self.phase, self.kernel, self.workers = phase, kernel, workers
        self.tiles, self.kinds, self.results = tiles, kinds, results

    @abc.abstractmethod
    def regions(self, kind: int) -> tuple[Region, ...]: ...

    @abc.abstractmethod
    def weights(self) -> Ints:
        """A rough measure of each holder's work, to put the kinds in order."""

    def plan(self, kind: int) -> TilePlan:
        return plan_tile(self.regions(kind), self.kernel, self.workers)

    def sample(self, kind: int) -> tuple[TilePlan, float]:
        """The plan for a kind or for a part of it, and how many such parts make the whole."""
        return self.plan(kind), 1.0

    def per_holder(self, amounts: Ints) -> Ints:
        """Totals of a quantity that is given for each span of results."""
        return np.bincount(self.results.holder, amounts, len(self.tiles)).astype(np.int64)

    @functools.cached_property
    def loads(self) -> Loads:
        """Exact for a few kinds. Of many, each is costed as the next heavier one of a sample."""
        weights = np.zeros(self.kinds.max() + 1, dtype=np.int64)
        weights[self.kinds] = self.weights()
        order = np.argsort(weights, kind="stable")
        step = ceil_div(len(order), _MAX_KINDS_COSTED)
        samples = [self.sample(kind) for kind in order[::-step].tolist()]
        table = np.array([np.multiply(_figures(plan), parts) for plan, parts in samples])
        sample_of_kind = np.empty_like(order)
        sample_of_kind[order[::-1]] = np.arange(len(order)) // step
        rows = np.ceil(table).astype(np.int64)[sample_of_kind[self.kinds]]
        plans = [plan for plan, _ in samples]
        return Loads(rows[:, 0:2], rows[:, 2:4], rows[:, 4], rows[:, 5], plans)


def _figures(plan: TilePlan) -> tuple[int, ...]:
    later = sum(vertex.step for vertex in plan.vertices)
    return (*plan.busiest, len(plan.vertices) - later, later, plan.scratch, plan.state_bytes)


class InputStage(Stage):
    """Each block of the input is reduced where it lies."""

    def __init__(self, holdings: Holdings, kernel: Kernel, workers: int) -> None:
        tiles = holdings.layout.block_tiles()
        super().__init__("input", kernel, workers, tiles, holdings.stretch_of_block, holdings.spans)
        self.stretches = holdings.stretches

    def regions(self, kind: int) -> tuple[Region, ...]:
        stretch = self.stretches[kind]
        return find_regions(*stretch) if stretch.length else ()

    def weights(self) -> Ints:
        lengths = np.array([stretch.length for stretch in self.stretches])
        return lengths[self.kinds] + self.per_holder(self.results.widths)

    def sample(self, kind: int) -> tuple[TilePlan, float]:
        axes, start, length = self.stretches[kind]
        kept = [index for index, axis in enumerate(axes) if not axis.reduced]
        if len(kept) > 1 and math.prod(axes[i].size for i in kept[:-1]) > _MAX_REGIONS_COSTED:
            # Every step of the next to last kept axis starts another region like the one before.
            part = _MAX_REGIONS_COSTED * math.prod(size for size, _ in axes[kept[-2] + 1 :])
            if length > part:
                regions = find_regions(axes, start, part)
                return plan_tile(regions, self.kernel, self.workers), length / part
        return super().sample(kind)


class ExchangeStage(Stage):
    """Partials are sent to the tiles that reduce them further.

    Each span of results is made from `rows` of its columns' partials, from `first_row` on, where a
    column's partials are in the order of their holders.
    """

    def __init__(
        self,
        phase: str,
        kernel: Kernel,
        workers: int,
        destinations: Spans,
        first_row: Ints,
        rows: Ints,
    ) -> None:
        order = np.argsort(destinations.holder, kind="stable")
        tiles, holder = np.unique(destinations.holder[order], return_inverse=True)
        results = Spans(holder, destinations.start[order], destinations.stop[order])
        self.first_row, self.rows = first_row[order], rows[order]
        shapes = list(zip(results.widths.tolist(), self.rows.tolist(), strict=True))
        edges = np.searchsorted(holder, np.arange(len(tiles) + 1)).tolist()
        known: dict[tuple[tuple[int, int], ...], int] = {}
        kinds = [
            known.setdefault(tuple(shapes[first:stop]), len(known))
            for first, stop in itertools.pairwise(edges)
        ]
        self.shapes = list(known)
        super().__init__(phase, kernel, workers, tiles, np.array(kinds), results)

    def regions(self, kind: int) -> tuple[Region, ...]:
        return _received_regions(self.shapes[kind])

    def weights(self) -> Ints:
        return self.per_holder((self.results.widths + MIN_GROUP_ELEMENTS) * self.rows)

    def sample(self, kind: int) -> tuple[TilePlan, float]:
        shapes = self.shapes[kind]
        part = shapes[:_MAX_REGIONS_COSTED]
        plan = plan_tile(_received_regions(part), self.kernel, self.workers)
        return plan, len(shapes) / len(part)

    def received_bytes(self) -> Ints:
        """For each holder. Exchange moves whole words, so each row is padded to them."""
        words = -(-self.results.widths * self.kernel.source.size // WORD_BYTES)
        return self.per_holder(words * WORD_BYTES * self.rows)


def _received_regions(shapes: Sequence[tuple[int, int]]) -> tuple[Region, ...]:
    regions, slot, offset = [], 0, 0
    for width, rows in shapes:
        run = Run(offset, rows, width)
        regions.append(Region(slot, width, (run,), regular=False, received=True))
        slot, offset = slot + width, offset + width * rows
    return tuple(regions)


class Segments(NamedTuple):
    """The columns from one edge to the next have the same holders, `rows` of them."""

    edges: Ints
    rows: Ints

    @classmethod
    def of(cls, spans: Spans) -> "Segments":
        edges = np.unique(np.concatenate([spans.start, spans.stop]))
        opened, closed = (
            np.searchsorted(np.sort(ends), edges[:-1], side="right")
            for ends in (spans.start, spans.stop)
        )
        return cls(edges, opened - closed)

    @property
    def columns(self) -> int:
        return int(self.edges[-1])

    @property
    def partials(self) -> int:
        return int(np.diff(self.edges) @ self.rows)


def needs_intermediate_stage(spans: Spans, segments: Segments, target: Target) -> bool:
    spread = len(np.unique(spans.holder)) > 0.75 * target.tiles
    if spread and segments.rows.max() < 2 * math.sqrt(target.tiles):
        return False
    return segments.partials > MIN_GROUP_ELEMENTS * segments.columns


def intermediate_stage(
    segments: Segments, kernel: Kernel, target: Target, first_tile: int
) -> ExchangeStage:
    """Cut the partials into about one group of rows and columns for each tile."""
    grain, widths = kernel.lanes(kernel.source), np.diff(segments.edges)
    fan_in = math.isqrt(segments.partials // segments.columns)
    piece_grains = max(
        1, int(widths.min()) // grain // fan_in, ceil_div(segments.columns, grain * target.tiles)
    )
    grains = -(-widths // grain)
    pieces = np.maximum(1, grains // piece_grains)
    segment, first, stop = _even_parts(grains, pieces)
    start = segments.edges[segment] + first * grain
    stop = np.minimum(segments.edges[segment] + stop * grain, segments.edges[segment + 1])

    rows = segments.rows[segment]
    share = max(MIN_GROUP_ELEMENTS, segments.partials // target.tiles)
    groups = np.maximum(1, np.minimum((stop - start) * rows // share, rows // 2))
    piece, first_row, stop_row = _even_parts(rows, groups)
    tiles = (first_tile + np.arange(len(piece))) % target.tiles
    destinations = Spans(tiles, start[piece], stop[piece])
    return ExchangeStage(
        "intermediate", kernel, target.workers, destinations, first_row, stop_row - first_row
    )


def output_stage(segments: Segments, kernel: Kernel, workers: int, output: Layout) -> ExchangeStage:
    """Every partial goes to the tile that holds its output."""
    bounds = output.bounds()
    edges = np.union1d(segments.edges, bounds)
    block, segment = (
        np.searchsorted(cuts, edges[:-1], side="right") - 1 for cuts in (bounds, segments.edges)
    )
    destinations = Spans(output.block_tiles()[block], edges[:-1], edges[1:])
    rows = segments.rows[segment]
    return ExchangeStage("output", kernel, workers, destinations, np.zeros_like(rows), rows)


def _even_parts(sizes: Ints, parts: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut each size into its number of parts: (which size, start, stop) for every part."""
    which, index = enumerate_ranges(parts)
    size, count = sizes[which], parts[which]
    return which, index * size // count, (index + 1) * size // count


def enumerate_ranges(counts: Ints) -> tuple[Ints, Ints]:
    """All pairs (i, j) with j below `counts[i]`, in order."""
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) - (np.cumsum(counts) - counts)[which]
