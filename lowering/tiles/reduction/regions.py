"""A region: adjacent outputs on one tile, and the partials that feed them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ipusim.ir.errors import Error
from ipusim.lowering.tiles.mapping import Ints


class Run(NamedTuple):
    """Evenly spaced rows of partials in a tile's memory.

    A row holds the region's `inner` partials for each output in turn. There are `rows` of them,
    `stride` elements apart, and that pattern comes `repeats` times, `repeat_stride` apart.
    """

    offset: int
    rows: int
    stride: int
    repeats: int = 1
    repeat_stride: int = 0

    @property
    def all_rows(self) -> int:
        return self.rows * self.repeats

    def row_starts(self) -> Ints:
        repeats = np.arange(self.repeats)[:, None] * self.repeat_stride
        return (self.offset + repeats + np.arange(self.rows) * self.stride).ravel()

    def take(self, first: int, count: int) -> Iterator["Run"]:
        """Some consecutive rows of this run: a broken repeat, whole ones, and a broken one."""
        while count:
            repeat, row = divmod(first, self.rows)
            offset = self.offset + repeat * self.repeat_stride + row * self.stride
            if row == 0 and count >= 2 * self.rows:
                part = self._replace(offset=offset, repeats=count // self.rows)
            else:
                part = Run(offset, min(count, self.rows - row), self.stride)
            yield part
            first, count = first + part.all_rows, count - part.all_rows


class Region(NamedTuple):
    """The `width` outputs from slot `output` on, and their partials.

    Regular partials are one run, which a vertex can walk by strides. Irregular partials reach a
    vertex as a list of contiguous pieces.
    """

    output: int
    width: int
    runs: tuple[Run, ...]
    inner: int = 1
    regular: bool = True
    # Each row came from a different tile, so it is a piece of its own wherever it lies.
    received: bool = False

    @property
    def rows(self) -> int:
        return sum(run.rows * run.repeats for run in self.runs)

    @property
    def factor(self) -> int:
        """Partials for each output."""
        return self.rows * self.inner

    @property
    def elements(self) -> int:
        return self.factor * self.width

    @property
    def reductions(self) -> int:
        """A row with an inner factor stands for one scalar reduction for each of its outputs."""
        return self.width if self.inner > 1 else 1

    def pieces(self) -> list[tuple[int, int]]:
        """The contiguous stretches of partials, in order, as (how many, elements in each)."""
        row = self.width * self.inner
        return [
            (run.repeats, run.rows * row)
            if run.stride == row and not self.received
            else (run.all_rows, row)
            for run in self.runs
        ]

    @property
    def piece_count(self) -> int:
        return sum(count for count, _ in self.pieces())

    def indices(self) -> Ints:
        """Where the partials are: one row for each output, in the order they are combined."""
        starts = np.concatenate([run.row_starts() for run in self.runs])
        first_column = (starts[:, None] + np.arange(self.inner)).ravel()
        return np.arange(self.width)[:, None] * self.inner + first_column

    def columns(self, first: int, width: int) -> "Region":
        """The part of this region that makes some of its outputs."""
        shift = first * self.inner
        runs = tuple(Run(run.offset + shift, *run[1:]) for run in self.runs)
        return Region(self.output + first, width, runs, *self[3:])

    def split_rows(self, counts: Sequence[int]) -> list["Region"]:
        """One region for each count of consecutive rows. All still name the same outputs."""
        regular = self.regular and self.runs[0].repeats == 1
        parts, run_index, row = [], 0, 0
        for count in counts:
            runs: list[Run] = []
            while count:
                run = self.runs[run_index]
                taken = min(count, run.all_rows - row)
                runs.extend(run.take(row, taken))
                count, row = count - taken, row + taken
                if row == run.all_rows:
                    run_index, row = run_index + 1, 0
            parts.append(self._replace(runs=tuple(runs), regular=regular))
        return parts

    def one_partial_a_row(self) -> "Region":
        """A region of one output, with its inner factor counted as rows."""
        if self.inner == 1:
            return self
        runs = [
            Run(run.offset + repeat * run.repeat_stride, self.inner, 1, run.rows, run.stride)
            for run in self.runs
            for repeat in range(run.repeats)
        ]
        return Region(self.output, 1, tuple(runs), regular=self.regular and len(runs) == 1)

    def check(self) -> None:
        if self.width < 1:
            raise Error("A reduction region has no outputs.")
        if not self.runs or self.inner < 1 or any(run.all_rows < 1 for run in self.runs):
            raise Error(f"The reduction into slot {self.output} has an empty set of partials.")
        row = self.width * self.inner
        if any(run.rows > 1 and run.stride < row for run in self.runs):
            raise Error(
                f"The partials for slot {self.output} are ragged: each row must hold {row} "
                "elements, the same number for every output."
            )
