"""The search for the fastest plan whose temporary memory is within the limit."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.contraction import kernels
from ipusim.lowering.tiles.contraction.problem import Contraction, ContractionPlan
from ipusim.lowering.tiles.mapping import Ints, Shape, ceil_div
from ipusim.lowering.tiles.phases import copy_cycles, exchange_cycles, loop_cycles
from ipusim.lowering.tiles.splits import candidate_splits, combinations
from ipusim.lowering.tiles.targets import Target

_SERIAL_STEPS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 256)
_MOST_CANDIDATES = 6000
_MOST_WINDOW_SUBSETS = 2


@dataclass(frozen=True)
class Form:
    """One way to put a problem to the tiles, before it is split."""

    problem: Contraction
    expanded: Shape
    method: str
    swapped: bool

    @functools.cached_property
    def work(self) -> Contraction:
        """The problem as the kernel sees it."""
        work = self.problem.expanded(self.expanded)
        return work.swapped() if self.swapped else work

    @functools.cached_property
    def unrolled_size(self) -> int:
        """Elements of the copy of the left operand that unrolling makes, if it makes one."""
        unrolled = self.problem.expanded(self.expanded)
        return unrolled.lhs_size if unrolled.depth > self.problem.depth else 0


@functools.lru_cache(maxsize=4096)
def plan_contraction(problem: Contraction, target: Target, proportion: float) -> ContractionPlan:
    """The fastest plan that needs at most `proportion` of a tile's memory for its temporaries.

    As in PopLibs, a limit that nothing meets is doubled until something does.
    """
    found = [_Candidates(form, 1, 1, target) for form in _forms(problem, target)]
    limit = max(1.0, proportion * target.bytes_per_tile)
    promising = sorted(found, key=lambda candidates: candidates.cycles.min())[:3]
    if promising[0].temporary[promising[0].cycles.argmin()] > limit:
        for candidates in promising:
            found += _serial_candidates(candidates, limit, target)
    least = min(candidates.temporary.min() for candidates in found)
    while limit < least:
        limit *= 2
    best = min(found, key=lambda candidates: candidates.within(limit).min())
    return best.plan(int(best.within(limit).argmin()))


def _forms(problem: Contraction, target: Target) -> Iterator[Form]:
    flat = [axis for axis, window in enumerate(problem.windows) if window.taps == 1]
    wide = [axis for axis, window in enumerate(problem.windows) if window.taps > 1]
    if len(wide) <= _MOST_WINDOW_SUBSETS:
        subsets = [c for n in range(len(wide) + 1) for c in itertools.combinations(wide, n)]
    else:
        subsets = [(), tuple(wide[-1:]), tuple(wide)]
    _, depth_grain, column_grain = kernels.grains("amp", problem.precision, target)
    for subset in subsets:
        expanded = tuple(sorted([*flat, *subset]))
        for swapped in (False, True) if len(subset) == len(wide) else (False,):
            work = Form(problem, expanded, "amp", swapped).work
            thin = work.columns < column_grain or work.depth < depth_grain
            methods = ["amp"] if problem.precision.floating else ["dot"]
            if thin and problem.precision.floating and problem.precision.operand > 1:
                methods += ["dot", "groupwise"] if work.groups > 1 else ["dot"]
            for method in methods:
                yield Form(problem, expanded, method, swapped)


def _serial_candidates(
    parallel: "_Candidates", limit: float, target: Target
) -> Iterator["_Candidates"]:
    """Ever more steps over the columns, and over the depth, until the fastest split fits."""
    for over_depth, grains in ((False, parallel.column_grains), (True, parallel.depth_grains)):
        best = parallel.within(limit).min()
        for steps in (steps for steps in _SERIAL_STEPS if steps <= grains):
            serial = (steps, 1) if over_depth else (1, steps)
            candidates = _Candidates(parallel.form, *serial, target)
            yield candidates
            if candidates.cycles.min() >= best:
                break
            best = min(best, candidates.within(limit).min())
            if candidates.temporary[candidates.cycles.argmin()] <= limit:
                break


class _Candidates:
    """Every split of one form worth trying, with its estimated cycles and temporary bytes."""

    def __init__(self, form: Form, serial_depth: int, serial_columns: int, target: Target) -> None:
        self.form, self.target = form, target
        self.serial_depth, self.serial_columns = serial_depth, serial_columns
        work = form.work
        self.grains = kernels.grains(form.method, work.precision, target)
        self.group_grains = ceil_div(work.groups, self.grains[0])
        self.depth_grains = ceil_div(work.depth, self.grains[1] * serial_depth)
        self.column_grains = ceil_div(work.columns, self.grains[2] * serial_columns)
        self._enumerate()
        self._size_blocks()
        self._estimate()

    def _enumerate(self) -> None:
        work, tiles = self.form.work, self.target.tiles
        taps = [window.taps for window in work.windows]
        # Only the longest kernel axis is split.
        self.kernel_axis = int(np.argmax(taps)) if taps else None
        sizes = (self.group_grains, self.depth_grains, max(taps, default=1), self.column_grains)
        splits = candidate_splits(sizes, tiles, _MOST_CANDIDATES)
        self.group_split, self.depth_split, self.kernel_split, self.column_split = splits
        # Output positions take all the tiles that are left.
        used, options = _position_splits(work.rows, work.windows, tiles)
        choice = np.searchsorted(used, tiles // math.prod(splits), side="right") - 1
        self.row_split, *self.field_splits = (axis[choice] for axis in options)

    def _size_blocks(self) -> None:
        work, precision = self.form.work, self.form.work.precision
        rows = ceil_div(work.rows, self.row_split)
        positions = inputs = active = lines = rows
        taps: Any = 1
        for axis, (window, split) in enumerate(zip(work.windows, self.field_splits, strict=True)):
            outputs = ceil_div(window.outputs, split)
            own_taps = ceil_div(window.taps, self.kernel_split if axis == self.kernel_axis else 1)
            span = (outputs - 1) * window.stride + (own_taps - 1) * window.kernel_dilation + 1
            reach = np.minimum(ceil_div(span, window.input_dilation), outputs * own_taps)
            inputs = inputs * np.minimum(reach, window.inputs)
            lines = active
            active = active * np.minimum(ceil_div(outputs, window.input_dilation), window.inputs)
            if not window.is_dilated:
                # Taps that meet only padding on this tile are skipped.
                own_taps = np.minimum(own_taps, (outputs - 1) * window.stride + window.inputs)
            positions, taps = positions * outputs, taps * own_taps
        if work.windows:
            # The kernel runs along whichever axis is longest.
            lines = np.minimum(lines, ceil_div(active, rows))
        groups = ceil_div(self.group_grains, self.group_split)
        depth = ceil_div(self.depth_grains, self.depth_split)
        columns = ceil_div(self.column_grains, self.column_split)
        self.kernel_cycles = kernels.kernel_cycles(
            self.form.method,
            (groups * 1.0, active, depth, columns),
            taps,
            lines if work.windows else 1,
            precision,
            self.target,
        )
        groups, depth, columns = (
            count * float(grain)
            for count, grain in zip((groups, depth, columns), self.grains, strict=True)
        )
        self.block = (groups, positions, depth, columns)
        self.streamed_bytes = groups * inputs * depth * precision.operand
        self.held_bytes = groups * taps * depth * columns * precision.operand
        self.outputs = groups * positions * columns

    def _estimate(self) -> None:
        form, target, precision = self.form, self.target, self.form.work.precision
        # Two tiles on one bus receive the same rows at twice the rate.
        paired = np.where(self.column_split % 2 == 0, 0.5, 1.0)
        streamed, held = self.streamed_bytes * paired, self.held_bytes
        # A weight that dwarfs the rest is laid out for the plan: a block with one reader stays put.
        if form.work.is_dwarfed_by == "lhs":
            streamed = np.where(self.column_split == 1, 0, streamed)
        elif form.work.is_dwarfed_by == "rhs":
            held = np.where(self.row_split == 1, 0, held)
        step = exchange_cycles(streamed + held, target) + self.kernel_cycles

        stages, fan_in = kernels.reduction_stages(self.depth_split * self.kernel_split)
        outputs = self.outputs
        for stage in range(int(stages.max())):
            share = np.ceil(outputs / fan_in)
            cycles = exchange_cycles(share * (fan_in - 1) * precision.partial, target)
            cycles = cycles + kernels.reduction_cycles(share, fan_in, precision.partial, target)
            step = step + np.where(stage < stages, cycles, 0)
            outputs = np.where(stage < stages, share, outputs)
        step = step + np.where(stages == 0, kernels.cast_cycles(outputs, precision, target), 0)

        steps = self.serial_depth * self.serial_columns
        if self.serial_depth > 1:
            step = step + loop_cycles(outputs, 3, 2, target)
        if steps > 1:
            sliced = form.work.rhs_size / steps / target.tiles
            step = step + copy_cycles(sliced, precision.operand)
            step = step + copy_cycles(outputs, precision.result)
        self.cycles = steps * step + _preparation_cycles(form, target)

        partials = self.outputs * precision.partial
        operands = self.streamed_bytes + self.held_bytes
        self.temporary = partials + np.maximum(operands, np.where(stages > 0, partials, 0))
        row_steps = self.serial_columns if form.swapped else 1
        unrolled = form.unrolled_size * precision.operand / target.tiles
        self.temporary += unrolled / (self.serial_depth * row_steps)

    def within(self, limit: float) -> Any:
        return np.where(self.temporary <= limit, self.cycles, np.inf)

    def plan(self, index: int) -> ContractionPlan:
        form, swapped = self.form, self.form.swapped

        def chosen(values: Any) -> int:
            return math.ceil(values[index])

        def in_order(streamed: int, held: int) -> tuple[int, int]:
            return (held, streamed) if swapped else (streamed, held)

        groups, positions, depth, columns = map(chosen, self.block)
        positions, columns = in_order(positions, columns)
        row_split, column_split = in_order(chosen(self.row_split), chosen(self.column_split))
        serial_rows, serial_columns = in_order(1, self.serial_columns)
        lhs_bytes, rhs_bytes = in_order(chosen(self.streamed_bytes), chosen(self.held_bytes))
        return ContractionPlan(
            problem=form.problem,
            expanded=form.expanded,
            method=form.method,
            swapped=swapped,
            group_split=chosen(self.group_split),
            row_split=row_split,
            field_splits=tuple(map(chosen, self.field_splits)),
            depth_split=chosen(self.depth_split),
            kernel_splits=tuple(
                chosen(self.kernel_split) if axis == self.kernel_axis else 1
                for axis in range(len(form.work.windows))
            ),
            column_split=column_split,
            serial_rows=serial_rows,
            serial_depth=self.serial_depth,
            serial_columns=serial_columns,
            block=(groups, positions, depth, columns),
            depth_grain=self.grains[1],
            column_grain=1 if swapped else self.grains[2],
            reduction_fan_ins=_fan_ins(chosen(self.depth_split) * chosen(self.kernel_split)),
            lhs_block_bytes=lhs_bytes,
            rhs_block_bytes=rhs_bytes,
            partial_block_bytes=chosen(self.outputs) * form.work.precision.partial,
            kernel_cycles=chosen(self.kernel_cycles),
        )


def _preparation_cycles(form: Form, target: Target) -> float:
    """Unrolling windows beforehand, and transposing the result of swapped operands afterwards."""
    problem, work, cycles = form.problem, form.work, 0.0
    itemsize = problem.precision.operand
    if form.unrolled_size:
        elements = form.unrolled_size / target.tiles
        cycles += exchange_cycles(elements * itemsize, target)
        cycles += copy_cycles(elements, itemsize, problem.depth) + constants.REGROUP_START_CYCLES
    if form.swapped and min(work.rows, work.columns) > 1:
        cycles += copy_cycles(work.groups * work.rows * work.columns / target.tiles, itemsize, 1)
    return cycles


@functools.lru_cache(maxsize=1024)
def _position_splits(rows: int, windows: tuple[Any, ...], tiles: int) -> tuple[Ints, list[Ints]]:
    """Splits of the rows and of each window's outputs, each better than all that use fewer tiles.

    Returns the tiles that each uses, ascending, and its split of every axis.
    """
    sizes = [rows, *(window.outputs for window in windows)]
    spacing = (1, 1.04, 1.1, 1.4)[min(len(windows), 3)]
    splits = combinations(sizes, tiles, spacing)
    parts = [ceil_div(size, split) for size, split in zip(sizes, splits, strict=True)]
    with_halo = parts[0] * 1.0
    for window, outputs in zip(windows, parts[1:], strict=True):
        with_halo = with_halo * (outputs + (min(window.taps, window.outputs) - 1) / window.stride)
    load = 4.0 * math.prod(parts) + with_halo
    used = np.prod(splits, axis=0)
    order = np.lexsort((load, used))
    lightest = np.minimum.accumulate(load[order])
    order = order[np.concatenate(([True], lightest[1:] < lightest[:-1]))]
    return used[order], [split[order] for split in splits]


def _fan_ins(partials: int) -> Shape:
    stages, fan_in = map(int, kernels.reduction_stages(np.int64(partials)))
    fan_ins = []
    for _ in range(stages):
        fan_ins.append(min(fan_in, partials))
        partials = ceil_div(partials, fan_in)
    return tuple(fan_ins)
