"""The ops that take a tensor apart into shards, and those that put it together again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.ir.axes import Reduce
from ipusim.ir.editing import Emitter, with_entry
from ipusim.ir.graph import Purpose, Shape, Spec, Tensor, constant
from ipusim.ir.transforms.memory.sharding.forms import Form, Offset, Split, shard_spec

INDEX = Spec((), np.dtype(np.int32))
Index = int | Tensor  # a shard's number: an int makes static slices, a tensor dynamic ones


def piece(emitter: Emitter, whole: Tensor, form: Form, index: Index, count: int) -> Tensor:
    """One shard's form of a whole tensor."""
    if form is None:
        return whole
    if isinstance(form, Split):
        rows = emitter.reshape(whole, _unfolded(whole.shape, form, count))
        axis = form.axis + 1
        if isinstance(index, int):
            row = emitter.slice_axis(rows, axis, index, index + 1)
        else:
            sizes = with_entry(rows.shape, axis, 1)
            row = emitter.op("dynamic_slice", rows, *_starts(rows, axis, index), sizes=sizes)
        return emitter.reshape(row, shard_spec(whole.spec, form, count).shape)
    number = constant(index, INDEX.dtype) if isinstance(index, int) else index
    if isinstance(form, Offset):
        step = constant(form.step, whole.dtype)
        return emitter.op("add", whole, emitter.op("mul", emitter.cast(number, whole.dtype), step))
    # As terms of a sum: the first shard has it all.
    is_first = emitter.op("eq", number, constant(0, INDEX.dtype))
    return emitter.op("select", is_first, emitter.full(whole.spec), whole)


def stacked(emitter: Emitter, whole: Tensor, split: Split, count: int) -> Tensor:
    """A view of a tensor with its shards along a new leading axis."""
    shape = (count, *shard_spec(whole.spec, split, count).shape)
    if _is_contiguous(whole.shape, split):
        return emitter.reshape(whole, shape)
    rows = emitter.reshape(whole, _unfolded(whole.shape, split, count))
    order = _moved(rows.rank, split.axis + 1, 0)
    return emitter.reshape(emitter.op("transpose", rows, permutation=order), shape)


def unstacked(emitter: Emitter, stack: Tensor, split: Split, shape: Shape) -> Tensor:
    """The inverse of `stacked`."""
    if not _is_contiguous(shape, split):
        unfolded = _unfolded(shape, split, stack.shape[0])
        leading = [unfolded[axis] for axis in _moved(len(unfolded), split.axis + 1, 0)]
        order = _moved(len(unfolded), 0, split.axis + 1)
        stack = emitter.op("transpose", emitter.reshape(stack, leading), permutation=order)
    return emitter.reshape(stack, shape)


def concatenated(emitter: Emitter, parts: Sequence[Tensor], split: Split, shape: Shape) -> Tensor:
    if split.groups == 1:
        return emitter.op("concat", *parts, axis=split.axis)
    rows = [emitter.reshape(part, _unfolded(part.shape, split, 1)) for part in parts]
    return emitter.reshape(emitter.op("concat", *rows, axis=split.axis + 1), shape)


def blank(emitter: Emitter, spec: Spec, split: Split, count: int) -> Tensor:
    """Room for `inserted` to fill, shard by shard. It needs a reshape once it is full."""
    return emitter.full(Spec(_unfolded(spec.shape, split, count), spec.dtype))


def inserted(emitter: Emitter, rows: Tensor, part: Tensor, split: Split, index: Tensor) -> Tensor:
    row = emitter.reshape(part, _unfolded(part.shape, split, 1))
    return emitter.op("dynamic_update", rows, row, *_starts(rows, split.axis + 1, index))


def empty_total(emitter: Emitter, spec: Spec, reduce: Reduce) -> Tensor:
    """What a reduction starts from."""
    return emitter.full(spec, _neutral(reduce.op, spec.dtype))


def folded(emitter: Emitter, total: Tensor | None, part: Tensor, reduce: Reduce) -> Tensor:

    if reduce.scale != 1:
        part = emitter.op("mul", part, constant(reduce.scale, part.dtype))
    kind = "add" if reduce.op == "mean" else reduce.op
    return part if total is None else emitter.op(kind, total, part)


def finished(emitter: Emitter, total: Tensor, reduce: Reduce, spec: Spec, count: int) -> Tensor:
    if reduce.op == "mean":
        total = emitter.op("div", total, constant(count, total.dtype))
    total.purpose = Purpose.ACCUMULATOR
    return emitter.cast(total, spec.dtype)


def _neutral(op: str, dtype: np.dtype) -> Any:
    if op == "and":
        return ~np.zeros((), dtype)
    if op not in ("max", "min"):
        return int(op == "mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return op == "min"
    return -np.inf if op == "max" else np.inf


def _unfolded(shape: Shape, split: Split, count: int) -> Shape:
    """The shape with the split axis as three: groups, shards, and a shard's part of a group."""
    part = shape[split.axis] // (split.groups * count)
    return (*shape[: split.axis], split.groups, count, part, *shape[split.axis + 1 :])


def _is_contiguous(shape: Shape, split: Split) -> bool:
    return split.groups == 1 and all(length == 1 for length in shape[: split.axis])


def _moved(rank: int, source: int, destination: int) -> Shape:
    order = [axis for axis in range(rank) if axis != source]
    order.insert(destination, source)
    return tuple(order)


def _starts(x: Tensor, axis: int, index: Tensor) -> list[Tensor]:
    zero = constant(0, INDEX.dtype)
    return [index if each == axis else zero for each in range(x.rank)]
