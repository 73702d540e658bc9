"""Cuts along an axis that an op indexes, so that each device has to know where its part starts."""

import numpy as np

from ipusim.ir.axes import SUM, other_axes
from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Op, Tensor, constant
from ipusim.ir.ops.lookups import Gather, Scatter
from ipusim.ir.ops.movement import Iota
from ipusim.ir.transforms.memory.sharding.cuts import make_cut
from ipusim.ir.transforms.memory.sharding.forms import Cut, Split


def cut_at(op: Op, x: Tensor, split: Split, count: int) -> Cut | None:
    """For a table that is split by rows, and for a count along the axis that is split."""
    if split.groups != 1:
        return None
    if isinstance(op, Iota):
        return make_cut(op, (), (split,), count) if op.dtype.kind in "iu" else None
    if not isinstance(op, Gather | Scatter) or split.axis not in _indexed(op):
        return None
    is_signed = op.inputs[1].dtype.kind == "i" and op.inputs[1].dtype.itemsize >= 4
    if op.slice_sizes[split.axis] != 1 or not is_signed or x.dtype.kind == "b":
        return None
    if isinstance(op, Gather):
        return Cut((split, None), (SUM,)) if x is op.inputs[0] else None
    return Cut((split, None, None), (split,)) if x in (op.inputs[0], op.output) else None


def needs_offset(op: Op, cut: Cut) -> bool:
    split = cut.outputs[0] if isinstance(op, Iota) else cut.inputs[0] if cut.inputs else None
    if not isinstance(split, Split):
        return False
    return split.axis in ((op.axis,) if isinstance(op, Iota) else _indexed(op))


def emit(e: Emitter, op: Op, cut: Cut, rank: Tensor, count: int) -> Tensor:
    """One device's part of an op that `needs_offset`. Its operands are that device's already."""
    if isinstance(op, Iota):
        start = e.op("mul", e.cast(rank, op.dtype), constant(op.shape[op.axis], op.dtype))
        return e.op("add", e.op("iota", **op.attrs), start)
    assert isinstance(op, Gather | Scatter) and isinstance(cut.inputs[0], Split)
    table, indices, *updates = op.inputs
    axis, dtype = cut.inputs[0].axis, indices.dtype
    rows, column = table.shape[axis], _indexed(op).index(axis)
    start = e.op("mul", e.cast(rank, dtype), constant(rows, dtype))
    row = e.slice_axis(indices, indices.rank - 1, column, column + 1)
    # An index out of bounds belongs to the nearest device, which treats it as the mode says.
    inside = e.op("min", e.op("max", row, constant(0, dtype)), constant(rows * count - 1, dtype))
    is_clipped = updates and op.mode != "fill"
    own = _with_column(e, indices, column, e.op("sub", inside if is_clipped else row, start))
    if updates:
        attrs = {"mode": "fill", "indices_are_sorted": False}
        return e.op("scatter", table, own, *updates, **op.attrs | attrs)
    attrs = {"mode": "fill" if op.mode == "fill" else "clip", "unique_indices": False}  # type: ignore[dict-item]
    found = e.op("gather", table, own, **op.attrs | attrs)
    is_own = e.op(
        "and",
        e.op("ge", inside, start),
        e.op("lt", e.op("sub", inside, start), constant(rows, dtype)),
    )
    lookups = other_axes(found.rank, op.attrs["offset_dims"])
    mask = e.op(
        "broadcast", e.reshape(is_own, row.shape[:-1]), shape=found.shape, axes=tuple(lookups)
    )
    return e.op("select", mask, constant(np.zeros((), found.dtype)), found)


def _indexed(op: Op) -> tuple[int, ...]:
    if isinstance(op, Gather):
        return op.start_index_map
    return op.scatter_dims_to_operand_dims if isinstance(op, Scatter) else ()


def _with_column(e: Emitter, indices: Tensor, column: int, values: Tensor) -> Tensor:
    last, width = indices.rank - 1, indices.shape[-1]
    if width == 1:
        return values
    parts = [e.slice_axis(indices, last, n, n + 1) for n in range(width)]
    return e.op("concat", *parts[:column], values, *parts[column + 1 :], axis=last)
