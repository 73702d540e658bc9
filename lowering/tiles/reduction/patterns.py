"""Finds the regions in a stretch of a tensor, from its shape alone."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ipusim.lowering.tiles.reduction.regions import Region, Run


class Axis(NamedTuple):
    size: int
    reduced: bool


# Axes in memory order, none of size one, kept and reduced by turns. Each combination of kept
# indices is a column, and columns are numbered in that order.
Axes = tuple[Axis, ...]


def merge_axes(axes: Iterable[Axis]) -> Axes:
    real = (axis for axis in axes if axis.size != 1)
    merged = tuple(
        Axis(math.prod(axis.size for axis in group), reduced)
        for reduced, group in itertools.groupby(real, key=lambda axis: axis.reduced)
    )
    return merged or (Axis(1, False),)


def column_of(axes: Axes, index: Any) -> Any:
    """The column of a flat index, or of an array of them."""
    column, columns_inside = index * 0, 1
    for size, reduced in reversed(axes):
        index, along = divmod(index, size)
        if not reduced:
            column, columns_inside = column + along * columns_inside, columns_inside * size
    return column


def boxes(axes: Axes, start: Any, stop: Any) -> Iterator[tuple[int, Any, Any]]:
    """Cut stretches into boxes (axis, start, stop): a range of one axis and all of those inside.

    A box covers consecutive columns. Bounds may be arrays, and some boxes come out empty.
    """
    least, most = (min, max) if isinstance(start, int) else (np.minimum, np.maximum)
    span = 1
    for axis in reversed(range(1, len(axes))):
        span *= axes[axis].size
        head = least(-(-start // span) * span, stop)
        tail = most(stop // span * span, head)
        yield axis, start, head
        yield axis, tail, stop
        start, stop = head, tail
    yield 0, start, stop


@functools.lru_cache(maxsize=4096)
def find_regions(axes: Axes, start: int, length: int) -> tuple[Region, ...]:
    """The regions of a tile that holds this stretch, with slots in the order of their columns.

    The stretch may run past the end of the first axis, and then wraps round to its start.
    """
    pieces = [
        piece
        for axis, low, high in boxes(axes, start, start + length)
        if low < high
        for piece in _box_regions(axes, axis, low, high, start)
    ]
    edges = sorted({edge for p in pieces for edge in (p.output, p.output + p.width)})
    position = {edge: index for index, edge in enumerate(edges)}
    covering: list[list[Region]] = [[] for _ in edges]
    for piece in sorted(pieces, key=lambda piece: piece.runs[0].offset):
        for index in range(position[piece.output], position[piece.output + piece.width]):
            first, stop = edges[index], edges[index + 1]
            covering[index].append(piece.columns(first - piece.output, stop - first))
    regions, slot = [], 0
    for parts in filter(None, covering):
        regions.append(_join(parts, slot))
        slot += parts[0].width
    return tuple(regions)


def _box_regions(axes: Axes, axis: int, low: int, high: int, origin: int) -> Iterator[Region]:
    """Regions of one box. For now their `output` is their first column."""
    sizes = [size for size, _ in axes[axis:]]
    strides = [math.prod(sizes[depth + 1 :]) for depth in range(len(sizes))]
    sizes[0] = (high - low) // strides[0]
    dims = list(zip(sizes, strides, (reduced for _, reduced in axes[axis:]), strict=True))
    inner = dims.pop()[0] if dims[-1][2] else 1
    width = dims.pop()[0] if dims else 1
    reduced = [(size, stride) for size, stride, is_reduced in dims if is_reduced and size > 1]
    rows = reduced.pop() if reduced else (1, width * inner)
    repeats = reduced.pop() if reduced else (1, 0)
    shifts = _offsets(reduced)
    column = column_of(axes, low)
    for offset in _offsets([(size, stride) for size, stride, is_reduced in dims if not is_reduced]):
        runs = tuple(Run(low - origin + offset + shift, *rows, *repeats) for shift in shifts)
        yield Region(column, width, runs, inner)
        column += width


def _offsets(dims: list[tuple[int, int]]) -> list[int]:
    offsets = [0]
    for size, stride in dims:
        offsets = [offset + step * stride for offset in offsets for step in range(size)]
    return offsets


def _join(parts: list[Region], slot: int) -> Region:
    """One region for the same columns of several boxes; regular if the rows keep one spacing."""
    if len({part.inner for part in parts}) > 1:
        parts = [part.one_partial_a_row() for part in parts]
    width, inner = parts[0].width, parts[0].inner
    runs: list[Run] = []
    for run in itertools.chain.from_iterable(part.runs for part in parts):
        longer = _extended(runs[-1], run) if runs else None
        if longer:
            runs[-1] = longer
        else:
            runs.append(run._replace(stride=width * inner) if run.rows == 1 else run)
    return Region(slot, width, tuple(runs), inner, regular=len(runs) == 1)


def _extended(run: Run, later: Run) -> Run | None:
    """The one run that is `run` followed by `later`, if there is one."""
    gap = later.offset - run.offset
    if run.repeats == later.repeats == 1:
        stride = _common_step(gap, (run.rows, run.stride), (later.rows, later.stride))
        if stride:
            return Run(run.offset, run.rows + later.rows, stride)
    if (run.rows, run.stride) == (later.rows, later.stride):
        stride = _common_step(gap, run[3:], later[3:])
        if stride:
            return run._replace(repeats=run.repeats + later.repeats, repeat_stride=stride)
    return None


def _common_step(gap: int, first: tuple[int, ...], second: tuple[int, ...]) -> int:
    """The step that carries one (count, step) series on into another, `gap` later; else 0."""
    step = first[1] if first[0] > 1 else gap
    return step if gap == first[0] * step and (second[0] == 1 or second[1] == step) else 0
