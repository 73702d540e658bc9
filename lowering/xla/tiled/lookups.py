"""Runs the plan of a gather or a scatter, on a table of (groups, rows, features)."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.axes import other_axes
from ipusim.ir.graph import is_float
from ipusim.ir.ops.lookups import Gather, Scatter
from ipusim.lowering.tiles.mapping import Shape, ceil_div
from ipusim.lowering.tiles.slicing import SlicePlan
from ipusim.lowering.xla.rules import lookup_axes
from ipusim.lowering.xla.scatter_reduce.rows import neutral
from ipusim.lowering.xla.scatter_reduce.tensors import restored
from ipusim.lowering.xla.tiled.tile_axis import Devices, TileAxis, fold, join_axes, split_axis

NO_ROW = -1
_COMBINERS = {"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min}


def gather_rows(plan: SlicePlan, table: Array, rows: Array, devices: Devices) -> Array:
    """(groups, lookups, features). Each part of the rows offers a candidate, and one is chosen."""
    groups, _, features = table.shape
    blocks = _to_blocks(plan, table)
    blocks = blocks.reshape(-1, *blocks.shape[2:])
    grid: list[TileAxis] = [((0, 0), 0), ((None, 1), 1), ((3, None), 3)]
    work = rows.size * features * plan.row_split // plan.serial_lookups

    def one_group(block: Array, rows: Array) -> Array:
        part, within = jnp.divmod(jnp.maximum(rows, 0), block.shape[1])
        candidates = block.at[:, within].get(mode="promise_in_bounds")
        return jnp.take_along_axis(candidates, part[None, ..., None, None], 0, mode="clip")[0]

    def step(rows: Array) -> Array:
        rows = split_axis(rows, 0, blocks.shape[:1])
        return devices.on_tiles(jax.vmap(one_group), (blocks, rows), grid, work)[:groups]

    steps = _deal_lookups(plan, rows, 0)
    found = step(steps[0])[None] if len(steps) == 1 else lax.map(step, steps)
    return join_axes(join_axes(jnp.moveaxis(found, 0, 1), 1, 3, rows.shape[1]), 2, 2, features)


def scatter_rows(
    plan: SlicePlan, combine: str, table: Array, rows: Array, updates: Array, devices: Devices
) -> Array:
    """Each part of the lookups updates its own copy of the table, and the copies are merged."""
    blocks = _to_blocks(plan, table)
    padded_rows = math.prod(blocks.shape[2:4])
    slots = math.prod(blocks.shape[:4])
    slot_of = jnp.where(rows == NO_ROW, slots, rows + padded_rows * np.arange(len(rows))[:, None])
    updates = split_axis(updates, 2, blocks.shape[4:])

    def update(copy: Array, slot_of: Array, updates: Array) -> Array:
        flat = copy.reshape(slots, *copy.shape[4:])
        return getattr(flat.at[slot_of], combine)(updates, mode="drop").reshape(copy.shape)

    def step(blocks: Array, share: Sequence[Array]) -> tuple[Array, None]:
        work = plan.lookup_split * blocks.size + share[1].size
        if plan.lookup_split == 1:
            operands = (blocks, share[0][:, 0], share[1][:, 0])
            return devices.on_tiles(update, operands, [((4, None, 2), 4)], work), None
        blank = jnp.full_like(blocks, neutral(combine, blocks.dtype))
        grid: list[TileAxis] = [((None, 1, 1), 0), ((4, None, 3), 5)]
        copies = devices.on_tiles(jax.vmap(update, (None, 1, 1)), (blank, *share), grid, work)
        narrow = is_float(blocks.dtype) and blocks.dtype.itemsize < 4
        wide = copies.astype(np.float32) if narrow else copies
        merged = fold(_COMBINERS[combine], wide, axis=0).astype(blocks.dtype)
        return _COMBINERS[combine](blocks, merged), None

    shares = (_deal_lookups(plan, slot_of, slots), _deal_lookups(plan, updates, 0))
    if plan.serial_lookups == 1:
        blocks, _ = step(blocks, [share[0] for share in shares])
    else:
        blocks, _ = lax.scan(step, blocks, shares)
    for axis, size in enumerate(table.shape):
        blocks = join_axes(blocks, axis, 2, size)
    return blocks


def _to_blocks(plan: SlicePlan, table: Array) -> Array:
    """Each of the three axes becomes two: the part, and the place within it."""
    splits = (plan.group_split, plan.row_split, plan.feature_split)
    for axis, grain in ((2, plan.feature_grain), (1, 1), (0, 1)):
        size = min(table.shape[axis], ceil_div(table.shape[axis], splits[axis] * grain) * grain)
        table = split_axis(table, axis, (splits[axis], size))
    return table


def _deal_lookups(plan: SlicePlan, x: Array, padding: int) -> Array:
    """(groups, lookups, ...) -> (serial step, groups, part, lookups of that part, ...)."""
    parts = (plan.serial_lookups, plan.lookup_split)
    dealt = split_axis(x, 1, (*parts, ceil_div(x.shape[1], math.prod(parts))), padding)
    return jnp.moveaxis(dealt, 1, 0)


class RowForm:
    """Any gather as lookups of whole rows. A scatter mirrors the gather that reads its updates."""

    def __init__(self, op: Gather | Scatter) -> None:
        self.table, self.window = op.inputs[0].shape, op.slice_sizes
        self.slices = (op.output if isinstance(op, Gather) else op.inputs[2]).shape
        self.axes = axes = lax.GatherDimensionNumbers(*lookup_axes(op))
        rank, groups = len(self.table), op.operand_batching_dims
        unindexed = other_axes(rank, groups, axes.start_index_map)
        self.features = [axis for axis in unindexed if self.window[axis] == self.table[axis]]
        self.table_order = _ordered(rank, groups, self.features)
        self.groups = math.prod(self.table[axis] for axis in groups)
        self.width = math.prod(self.table[axis] for axis in self.features)

        shown = other_axes(rank, groups, axes.collapsed_slice_dims)
        index_axes = other_axes(len(self.slices), axes.offset_dims)
        self.slice_order = _ordered(
            len(self.slices),
            [index_axes[axis] for axis in axes.start_indices_batching_dims],
            [out for a, out in zip(shown, axes.offset_dims, strict=True) if a in self.features],
        )

    def rows(self, indices: Array, clip: bool) -> Array:
        """Each lookup's row, as (groups, lookups): the same gather, from a table of numbers."""
        shape = [1 if axis in self.features else size for axis, size in enumerate(self.table)]
        window = [1 if axis in self.features else size for axis, size in enumerate(self.window)]
        numbers = lax.broadcasted_iota(np.int32, (self.groups, math.prod(shape) // self.groups), 1)
        numbers = restored(numbers, shape, self.table_order)
        mode = "clip" if clip else "fill"
        rows = lax.gather(numbers, indices, self.axes, window, mode=mode, fill_value=NO_ROW)
        return rows.transpose(self.slice_order).reshape(self.groups, -1)

    def table_rows(self, table: Array) -> Array:
        return table.transpose(self.table_order).reshape(self.groups, -1, self.width)

    def slice_rows(self, slices: Array) -> Array:
        return slices.transpose(self.slice_order).reshape(self.groups, -1, self.width)

    def as_table(self, rows: Array) -> Array:
        return restored(rows, self.table, self.table_order)

    def as_slices(self, rows: Array) -> Array:
        return restored(rows, self.slices, self.slice_order)


def _ordered(rank: int, first: Sequence[int], last: Sequence[int]) -> Shape:
    return (*first, *(axis for axis in range(rank) if axis not in (*first, *last)), *last)
