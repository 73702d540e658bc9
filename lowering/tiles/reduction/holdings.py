"""What each block of the input's layout holds: which stretch, feeding which columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipusim.lowering.tiles.mapping import Ints, Layout
from ipusim.lowering.tiles.reduction.patterns import Axes, Axis, boxes, column_of, merge_axes


class Stretch(NamedTuple):
    """The arguments of `find_regions`. Blocks with equal stretches have the same work."""

    axes: Axes
    start: int
    length: int


class Spans(NamedTuple):
    """Each entry is one partial for every column from `start` to `stop`, held by `holder`."""

    holder: Ints
    start: Ints
    stop: Ints

    @property
    def widths(self) -> Ints:
        return self.stop - self.start


@dataclass(frozen=True, eq=False)
class Holdings:
    """Columns are numbered in the order of storage, which need not be the output's."""

    layout: Layout
    stretches: list[Stretch]
    stretch_of_block: Ints
    spans: Spans
    # Set when the blocks are consecutive stretches of one tensor with these axes.
    axes: Axes | None = None
    starts: Ints | None = None

    def columns_at(self, positions: Ints) -> Ints:
        """The column of each of these positions; row i is about block i."""
        if self.axes is not None and self.starts is not None:
            return column_of(self.axes, self.starts[:, None] + positions)
        columns = np.zeros_like(positions)
        columns[self.spans.holder] = self.spans.start[:, None]
        for index, stretch in enumerate(self.stretches):
            if stretch.length:
                blocks = self.stretch_of_block == index
                columns[blocks] += column_of(stretch.axes, positions[blocks])
        return columns


def find_holdings(axes: Axes, layout: Layout) -> Holdings | None:
    """None if the layout cuts across kept and reduced axes in a way that has no pattern."""
    for shape, permutation in reversed(layout.transposes):
        groups = _regroup(axes, [shape[axis] for axis in permutation])
        if groups is None:
            return None
        axes = merge_axes(axis for index in np.argsort(permutation) for axis in groups[index])
    split = [axis for axis, parts in enumerate(layout.splits) if parts > 1]
    if not split:
        return _linear(axes, layout, np.array([0, layout.size]))
    if len(split) == 1 and math.prod(layout.shape[: split[0]]) == 1:
        inside = math.prod(layout.shape[split[0] + 1 :])
        return _linear(axes, layout, layout.bounds(split[0]) * inside)
    return _grid(axes, layout)


def _linear(axes: Axes, layout: Layout, bounds: Ints) -> Holdings:
    starts, lengths = bounds[:-1], np.diff(bounds)
    # A shift by whole steps of the first kept axis renames the columns and changes nothing else.
    first_kept = next((index for index, axis in enumerate(axes) if not axis.reduced), 0)
    period = math.prod(axis.size for axis in axes[first_kept + 1 :])
    keys, stretch_of_block = np.unique(lengths * period + starts % period, return_inverse=True)
    stretches = [Stretch(axes, key % period, key // period) for key in keys.tolist()]

    columns = math.prod(axis.size for axis in axes if not axis.reduced)
    _, lows, highs = map(np.array, zip(*boxes(axes, starts, bounds[1:]), strict=True))
    filled = lows < highs
    holder = np.nonzero(filled)[1]
    first, last = column_of(axes, lows[filled]), column_of(axes, highs[filled] - 1)
    spans = _united(Spans(holder, first, last + 1), columns)
    return Holdings(layout, stretches, stretch_of_block, spans, axes, starts)


def _united(spans: Spans, columns: int) -> Spans:
    """The same columns for each holder, in spans that neither overlap nor touch."""
    lane = spans.holder * (columns + 1)
    order = np.argsort(lane + spans.start, kind="stable")
    start, reach = (lane + spans.start)[order], np.maximum.accumulate((lane + spans.stop)[order])
    opens = np.concatenate([[True], start[1:] > reach[:-1]])
    holder, first = np.divmod(start[opens], columns + 1)
    return Spans(holder, first, reach[np.roll(opens, -1)] - holder * (columns + 1))


def _grid(axes: Axes, layout: Layout) -> Holdings | None:
    """Each block is a small whole tensor, and blocks with the same kept indices share columns."""
    groups = _regroup(axes, layout.shape)
    if groups is None:
        return None
    cuts: list[tuple[Ints, bool]] = []
    for index, group in enumerate(groups):
        cut = _cut(group, layout.bounds(index))
        if cut is None:
            return None
        cuts += cut
    roles = [reduced for _, reduced in cuts]
    grids = np.meshgrid(*(sizes for sizes, _ in cuts), indexing="ij")
    extents = np.stack([grid.ravel() for grid in grids], axis=1)
    shapes: dict[tuple[int, ...], int] = {}
    of_block = [shapes.setdefault(tuple(shape), len(shapes)) for shape in extents.tolist()]
    stretches = [
        Stretch(merge_axes(map(Axis, shape, roles)), 0, math.prod(shape)) for shape in shapes
    ]

    widths = np.ones((), dtype=np.int64)
    for sizes, reduced in cuts:
        widths = np.multiply.outer(widths, np.ones(1, dtype=np.int64) if reduced else sizes)
    stops = np.cumsum(widths).reshape(widths.shape)
    holder = np.flatnonzero(extents.all(axis=1))
    start, stop = (
        np.broadcast_to(edge, grids[0].shape).ravel()[holder] for edge in (stops - widths, stops)
    )
    return Holdings(layout, stretches, np.array(of_block), Spans(holder, start, stop))


def _cut(group: list[Axis], edges: Ints) -> list[tuple[Ints, bool]] | None:
    """The block sizes along each of the axes that make up one axis of storage."""
    group = group or [Axis(1, False)]
    inside, sizes = math.prod(axis.size for axis in group[1:]), np.diff(edges)
    if not (edges % inside).any():
        whole = [(np.array([size]), reduced) for size, reduced in group[1:]]
        return [(sizes // inside, group[0].reduced), *whole]
    halves = _regroup(group, [len(sizes), int(sizes[0])]) if (sizes == sizes[0]).all() else None
    if halves is None:
        return None
    across = [(np.ones(size, dtype=np.int64), reduced) for size, reduced in halves[0]]
    return across + [(np.array([size]), reduced) for size, reduced in halves[1]]


def _regroup(axes: Sequence[Axis], shape: Sequence[int]) -> list[list[Axis]] | None:
    """The axes within each dimension of another shape of the same size, if they divide evenly."""
    pending, groups = [axis for axis in reversed(axes) if axis.size > 1], []
    for room in shape:
        group = []
        while room > 1:
            size, reduced = pending.pop()
            taken = min(size, room)
            if max(size, room) % taken:
                return None
            if taken < size:
                pending.append(Axis(size // taken, reduced))
            group.append(Axis(taken, reduced))
            room //= taken
        groups.append(group)
    return groups
