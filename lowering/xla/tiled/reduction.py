"""Runs a reduction plan: each compute set is one operation over all tiles and workers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipusim.lowering.tiles.mapping import Ints
from ipusim.lowering.tiles.reduction import ReductionPlan
from ipusim.lowering.tiles.reduction.operations import LOGICAL, after_squaring
from ipusim.lowering.tiles.reduction.routing import UNUSED, RoutedStage
from ipusim.lowering.xla.tiled.tile_axis import Devices, filled, to_blocks

_SEGMENT_REDUCERS = {
    "add": jax.ops.segment_sum,
    "mul": jax.ops.segment_prod,
    "max": jax.ops.segment_max,
    "min": jax.ops.segment_min,
}


def run_reduction(plan: ReductionPlan, x: Array, devices: Devices) -> Array:
    """The outputs, in the plan's partial type."""
    if plan.op in LOGICAL and x.dtype != bool:
        return _bit_by_bit(plan, x, devices)
    routing, layout = plan.route(), plan.holdings.layout
    table = to_blocks(x, layout).astype(plan.partial_dtype)
    # Routing counts a block's elements without the padding that lies between them here.
    mask = filled(layout)
    positions: Ints | None = np.where(mask, mask.cumsum(axis=1) - 1, UNUSED)
    for routed in routing.stages:
        if routed.sources is not None:
            sources = routed.sources
            if positions is not None:
                padded = np.zeros(routing.blocks.shape, dtype=np.int64)
                padded[routing.blocks != UNUSED] = np.flatnonzero(mask)
                sources, positions = padded.ravel()[sources], None
            table = _take(table, sources)
        table, positions = _run_stage(routed, table, positions, devices), None
    return _take(table, routing.outputs).reshape(plan.output_shape)


def _bit_by_bit(plan: ReductionPlan, x: Array, devices: Devices) -> Array:
    """XLA cannot scatter with a bitwise operation, so each bit is reduced as a truth value."""
    shifts = jnp.arange(8 * x.dtype.itemsize, dtype=x.dtype)
    bits = jax.vmap(lambda shift: run_reduction(plan, (x >> shift) & 1 == 1, devices) << shift)
    return bits(shifts).sum(axis=0, dtype=x.dtype)


def _take(table: Array, indices: Ints) -> Array:
    rows = np.maximum(indices, 0).astype(np.uint32)
    return table.ravel().at[rows].get(mode="promise_in_bounds")


def _run_stage(
    routed: RoutedStage, table: Array, positions: Ints | None, devices: Devices
) -> Array:
    op, kinds = routed.stage.kernel.op, routed.stage.kinds
    slots = max(plan.outputs + plan.scratch for plan in routed.plans)
    first, first_rows = _destinations(routed, 0, table.shape[1], slots), kinds
    if positions is not None:
        unpadded = np.take_along_axis(first[kinds], positions, axis=1)
        first, first_rows = _distinct_rows(np.where(positions == UNUSED, slots, unpadded))
    second = _destinations(routed, 1, slots, slots)
    for row, plan in zip(second, routed.plans, strict=True):
        # Outputs that step 0 finished pass through step 1 as its only partial.
        finished = np.setdiff1d(np.arange(plan.outputs), row)
        row[finished] = finished

    def on_tiles(table: Array, first_rows: Array, kinds: Array) -> Array:
        partials = table * table if op == "square_add" else table
        results = _compute_set(after_squaring(op), partials, first, first_rows, slots)
        if any(plan.scratch for plan in routed.plans):
            results = _compute_set(after_squaring(op), results, second, kinds, slots)
        return results[:, : routed.outputs]

    table = devices.written(table)
    operands = (table, jnp.asarray(first_rows, np.uint32), jnp.asarray(kinds, np.uint32))
    return devices.on_tiles(on_tiles, operands, [((0, 0, 0), 0)], table.size)


def _destinations(routed: RoutedStage, step: int, length: int, nowhere: int) -> Ints:
    """For each kind of tile, the slot that each of its partials is reduced into."""
    table = np.full((len(routed.plans), length), nowhere)
    for row, plan in zip(table, routed.plans, strict=True):
        for region in (r for v in plan.vertices if v.step == step for r in v.regions):
            row[region.indices()] = region.output + np.arange(region.width)[:, None]
    return table


def _distinct_rows(table: Ints) -> tuple[Ints, Ints]:
    first_seen: dict[bytes, int] = {}
    firsts = [first_seen.setdefault(row.tobytes(), index) for index, row in enumerate(table)]
    distinct, rows = np.unique(firsts, return_inverse=True)
    return table[distinct], rows


def _compute_set(op: str, table: Array, destinations: Ints, rows: Array, slots: int) -> Array:
    """Scatters go in order of position, which is the order in which a worker accumulates."""
    on_tile: Any = functools.partial(_reduce_segments, op, slots)
    ids = jnp.asarray(destinations, jnp.int32)
    if len(destinations) == 1:
        return jax.vmap(on_tile, (0, None))(table, ids[0])
    return jax.vmap(on_tile)(table, ids[rows])


def _reduce_segments(op: str, slots: int, partials: Array, ids: Array) -> Array:
    if op == "log_add":
        peaks = jax.ops.segment_max(partials, ids, slots)
        peaks = jnp.where(jnp.isfinite(peaks), peaks, 0)
        return peaks + jnp.log(jax.ops.segment_sum(jnp.exp(partials - peaks[ids]), ids, slots))
    op = {"and": "min", "or": "max"}.get(op, op)
    if partials.dtype == bool:
        return _SEGMENT_REDUCERS[op](partials.astype(np.uint8), ids, slots).astype(bool)
    return _SEGMENT_REDUCERS[op](partials, ids, slots)
