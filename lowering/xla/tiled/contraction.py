"""Runs the plan of a matmul or a convolution.

The tile axis is kept as a grid of four: (depth, group, row, column) parts. An operand has only the
parts that it varies over, since the exchange sends the same block to a whole line of that grid.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.ops.compute import Conv, Matmul
from ipusim.lowering.tiles.contraction.problem import ContractionPlan
from ipusim.lowering.tiles.mapping import Shape, ceil_div
from ipusim.lowering.xla.tiled.tile_axis import Devices, TileAxis, fold, join_axes, split_axis


@dataclass(frozen=True)
class Arithmetic:
    """Products are summed in `wide` on `devices`. `stored` rounds a sum as partials do."""

    wide: np.dtype[Any]
    stored: Callable[[Array], Array]
    precision: Any
    devices: Devices


def run_matmul(
    plan: ContractionPlan, lhs: Array, rhs: Array, op: Matmul, arithmetic: Arithmetic
) -> Array:
    """The result as (groups, rows, columns), in the wide type."""
    problem = plan.problem

    def arranged(x: Array, side: int) -> Array:
        batch, depth, free = op.batch[side], op.contract[side], op.free_axes(side)
        x = x.transpose(*batch, *free, *depth) if side == 0 else x.transpose(*batch, *depth, *free)
        inner = (problem.rows, 1, 1, problem.depth) if side == 0 else (1, 1, problem.depth, -1)
        return x.reshape(problem.groups, *inner)

    return _contract(plan, arranged(lhs, 0), arranged(rhs, 1), arithmetic)


def run_convolution(
    plan: ContractionPlan, lhs: Array, rhs: Array, op: Conv, arithmetic: Arithmetic
) -> Array:
    """The result in the wide type."""
    problem, count = plan.problem, len(plan.problem.windows)
    groups, outputs = problem.groups, [window.outputs for window in problem.windows]
    kept = [axis for axis in range(count) if axis not in plan.expanded]
    # The taps that are split over tiles come first, and those unrolled into the depth last.
    parts = dict(zip(kept, plan.kernel_splits, strict=True))
    tap_order = [*sorted(kept, key=lambda axis: -parts[axis]), *plan.expanded]
    taps = [problem.windows[axis].taps for axis in tap_order]
    split_taps = taps[0] if kept else 1
    summed = (
        split_taps,
        math.prod(taps[1 : len(kept)]),
        math.prod(taps[len(kept) :]) * problem.depth,
    )

    batch, feature, *field = op.lhs_spec
    x = lhs.transpose(batch, *field, feature)
    if op.batch_groups > 1:
        x = x.reshape(groups, -1, *x.shape[1:])
    else:
        x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)
    x = _windows(x, plan, op.padding)
    field_order = [*plan.expanded, *kept]
    x = x.transpose(0, 1, *(2 + 2 * a for a in field_order), *(3 + 2 * a for a in tap_order), -1)
    position_sizes = (
        problem.rows * math.prod(outputs[axis] for axis in plan.expanded),
        *(outputs[axis] for axis in kept),
    )
    x = x.reshape(groups, *position_sizes, *summed)

    features, depth, *kernel = op.rhs_spec
    w = rhs.transpose(*(kernel[axis] for axis in tap_order), depth, features)
    w = jnp.moveaxis(w.reshape(*summed, groups, problem.columns), -2, 0)

    y = _contract(plan, x, w, arithmetic)
    y = jnp.moveaxis(y, 0, -2).reshape(problem.rows, *(outputs[a] for a in field_order), -1)
    y = y.transpose(0, -1, *(1 + np.argsort(field_order)))
    return y.transpose(np.argsort(op.out_spec))


def _windows(x: Array, plan: ContractionPlan, padding: Sequence[tuple[int, int]]) -> Array:
    """Replace each spatial axis of (groups, batch, *field, depth) by (outputs, taps)."""
    windows = plan.problem.windows
    edges = [(*pads, w.input_dilation - 1) for pads, w in zip(padding, windows, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *edges, (0, 0, 0)])
    for axis, window in reversed(list(enumerate(windows))):
        starts = np.arange(window.outputs)[:, None] * window.stride
        reads = starts + np.arange(window.taps) * window.kernel_dilation
        x = jnp.take(x, reads.astype(np.uint32), axis=2 + axis, mode="clip")
    return x


def _contract(plan: ContractionPlan, lhs: Array, rhs: Array, arithmetic: Arithmetic) -> Array:
    """(groups, *positions, *summed) x (groups, *summed, columns) -> (groups, *positions, columns).

    The three summed axes are the taps that are split over tiles, the other taps, and the depth.
    """
    groups, *positions = lhs.shape[:-3]
    columns = rhs.shape[-1]
    lhs = _cut_depth(lhs.astype(arithmetic.wide), 1 + len(positions), plan)
    rhs = _cut_depth(rhs.astype(arithmetic.wide), 1, plan)

    def cut(size: int, *parts: int) -> Shape:
        return (*parts, ceil_div(size, math.prod(parts)))

    # Axes now: serial step, depth part, grain, groups, then (positions, depth) or (depth, columns).
    field = list(enumerate(zip(positions[1:], plan.field_splits, strict=True), 5))
    for axis, (size, parts) in reversed(field):
        lhs = split_axis(lhs, axis, cut(size, parts))
    lhs = split_axis(lhs, 4, cut(positions[0], plan.serial_rows, plan.row_split))
    grains = ceil_div(columns, plan.column_grain * plan.serial_columns * plan.column_split)
    rhs = split_axis(rhs, 5, (plan.serial_columns, plan.column_split, grains * plan.column_grain))
    lhs, rhs = (split_axis(x, 3, cut(groups, plan.group_split)) for x in (lhs, rhs))

    def on_tiles(lhs: Array, rhs: Array) -> Array:
        partials = _on_each_tile(lhs, rhs, arithmetic)
        sums = _add_partials(partials, plan.reduction_fan_ins, arithmetic)
        return arithmetic.devices.written(sums)

    def step(pair: Sequence[Array]) -> Array:
        # The tiles that add up one output stay on one device.
        grid: list[TileAxis] = [((2, 2), 0), ((None, 5), 2 + 2 * len(positions))]
        grid += [((4 + 2 * axis, None), 2 + 2 * axis) for axis in range(len(positions))]
        work = plan.tiles_used * math.prod(plan.block) // plan.depth_grain
        return arithmetic.devices.on_tiles(on_tiles, pair, grid, work)

    def over_columns(lhs: Array) -> Array:
        return _in_turn(lambda rhs: _accumulate(step, (lhs, rhs), arithmetic), rhs, 6, -3)

    y = _in_turn(over_columns, lhs, 5, 2)
    y = join_axes(join_axes(y, 0, 2, groups), 1, 3, positions[0])
    for axis, size in enumerate(positions[1:], 2):
        y = join_axes(y, axis, 2, size)
    return join_axes(y, y.ndim - 3, 3, columns)


def _cut_depth(x: Array, axis: int, plan: ContractionPlan) -> Array:
    """Deal out the three summed axes from `axis` on, and put (serial step, part, grain) first.

    A grain is what is summed between two roundings: with float partials, a tile's whole share.
    """
    tap_parts = math.prod(plan.kernel_splits)
    grains = ceil_div(x.shape[axis + 2], plan.depth_grain * plan.serial_depth * plan.depth_split)
    x = split_axis(x, axis + 2, (plan.serial_depth, plan.depth_split, grains, plan.depth_grain))
    x = split_axis(x, axis, (tap_parts, ceil_div(x.shape[axis], tap_parts)))
    tap_part, split_taps, other_taps, serial, part, grain, within = range(axis, axis + 7)
    before, after = list(range(axis)), list(range(axis + 7, x.ndim))
    outer, steps = (serial, tap_part, part), (grain, split_taps, other_taps)
    leading = (plan.serial_depth, plan.partials_per_output)
    if plan.problem.precision.partial < 4:
        y = x.transpose(*outer, *steps, *before, within, *after)
        return y.reshape(*leading, -1, *x.shape[:axis], plan.depth_grain, *x.shape[axis + 7 :])
    y = x.transpose(*outer, *before, *steps, within, *after)
    return y.reshape(*leading, 1, *x.shape[:axis], -1, *x.shape[axis + 7 :])


def _on_each_tile(lhs: Array, rhs: Array, arithmetic: Arithmetic) -> Array:
    """Every tile's block of partials, as (depth part, *groups, *positions, *columns)."""

    def product(pair: Sequence[Array]) -> Array:
        left, right = pair
        dimensions = (((left.ndim - 1,), (3,)), ((0, 1, 2), (0, 1, 2)))
        return lax.dot_general(left, right, dimensions, precision=arithmetic.precision)

    return _accumulate(product, (jnp.moveaxis(lhs, 1, 0), jnp.moveaxis(rhs, 1, 0)), arithmetic)


def _add_partials(partials: Array, fan_ins: Shape, arithmetic: Arithmetic) -> Array:
    for fan_in in fan_ins:
        grouped = split_axis(partials, 0, (ceil_div(len(partials), fan_in), fan_in))
        partials = arithmetic.stored(fold(lax.add, grouped, axis=1))
    return partials[0]


def _accumulate(
    term: Callable[[Sequence[Array]], Array], operands: Sequence[Array], arithmetic: Arithmetic
) -> Array:
    """The running sum of `term` along the operands' first axis, rounded after every step."""
    total = arithmetic.stored(term([x[0] for x in operands]))
    if len(operands[0]) == 1:
        return total

    def step(total: Array, entries: Sequence[Array]) -> tuple[Array, None]:
        return arithmetic.stored(total + term(entries)), None

    return lax.scan(step, total, [x[1:] for x in operands])[0]


def _in_turn(function: Callable[[Array], Array], x: Array, axis: int, result_axis: int) -> Array:
    """One serial step for each entry of an axis."""
    steps = jnp.moveaxis(x, axis, 0)
    results = function(steps[0])[None] if len(steps) == 1 else lax.map(function, steps)
    return jnp.moveaxis(results, 0, result_axis)
