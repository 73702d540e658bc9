"""Cuts an op along one of its `split_axes`."""

import math
from typing import Any

from ipusim.ir.axes import Axis, Reduce
from ipusim.ir.editing import with_entry
from ipusim.ir.graph import Op, Shape, Tensor
from ipusim.ir.ops.exchange import AllReduce
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.ops.movement import Concat, Pad, Reshape, Slice
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Split, shard_spec


def cut_from_input(op: Op, position: int, split: Split, count: int) -> Cut | None:
    """The cut in which one operand is split as given, if the op allows it."""
    if isinstance(op, Reshape):
        result = _reshaped(op.inputs[0].shape, op.output.shape, split, count)
        return make_cut(op, (split,), (result,), count) if result else None
    axis = next((axis for axis in op.split_axes() if axis.inputs[position] == split.axis), None)
    return axis and cut_along(op, axis, split.groups, count)


def cut_from_output(op: Op, split: Split, count: int) -> Cut | None:
    """The cut in which the results are split as given, if the op allows it."""
    if isinstance(op, Reshape):
        operand = _reshaped(op.output.shape, op.inputs[0].shape, split, count)
        return make_cut(op, (operand,), (split,), count) if operand else None
    axis = next((axis for axis in op.split_axes() if axis.output == split.axis), None)
    return axis and cut_along(op, axis, split.groups, count)


def cut_at(op: Op, x: Tensor, split: Split, count: int) -> Cut | None:
    """The cut in which an operand or a result is split as given, for any group of shards that
    will all run the op. So it may be a marker or an all-reduce, too."""
    if isinstance(op, Accumulate | AllReduce):
        return Cut((split,), (split,)) if len(op.inputs) == 1 else None
    if x in op.inputs:
        cut = cut_from_input(op, op.inputs.index(x), split, count)
    else:
        cut = cut_from_output(op, split, count)
    return cut or _cut_between_runs(op, x, split, count)


def _cut_between_runs(op: Op, x: Tensor, split: Split, count: int) -> Cut | None:
    """Slicing or joining whole runs, as of a weight that holds queries, keys and values."""
    if not isinstance(op, Slice | Concat | Pad) or x.rank != op.output.rank:
        return None
    axis, run = split.axis, x.shape[split.axis] // split.groups
    attrs: dict[str, Any] = {}
    if isinstance(op, Slice):
        edges = [op.starts[axis], op.stops[axis]]
        starts, stops = (
            with_entry(each, axis, each[axis] // count) for each in (op.starts, op.stops)
        )
        attrs, is_dense = {"starts": starts, "stops": stops}, op.steps[axis] == 1
    elif isinstance(op, Pad):
        *edges, between = op.padding[axis]
        own = (edges[0] // count, edges[1] // count, 0)
        attrs, is_dense = (
            {"padding": (*op.padding[:axis], own, *op.padding[axis + 1 :])},
            not between,
        )
    else:
        edges, is_dense = [], True
    lengths = [y.shape[axis] for y in (*op.inputs, op.output) if y.rank]
    if not is_dense or any(n % run for n in (*edges, *lengths)) or 0 in lengths:
        return None
    forms = [Split(axis, y.shape[axis] // run) if y.rank else None for y in (*op.inputs, op.output)]
    return Cut(tuple(forms[:-1]), (forms[-1],), attrs)


def make_cut(op: Op, inputs: tuple[Form, ...], outputs: tuple[Form, ...], count: int) -> Cut:
    """A cut, with the attributes that spell out a shape made to fit a shard."""
    operands, results = (
        [shard_spec(x.spec, form, count) for x, form in zip(tensors, forms, strict=True)]
        for tensors, forms in ((op.inputs, inputs), (op.outputs, outputs))
    )
    return Cut(inputs, outputs, op.resized(operands, results))


def cut_along(op: Op, axis: Axis, groups: int, count: int) -> Cut:
    def form(place: int | Reduce | None) -> Form:
        return Split(place, groups) if isinstance(place, int) else place

    outputs = (form(axis.output),) * len(op.outputs)
    return make_cut(op, tuple(map(form, axis.inputs)), outputs, count)


def _reshaped(old: Shape, new: Shape, split: Split, count: int) -> Split | None:
    """The split of shape `new` that holds the same elements as `split` of shape `old`."""
    runs = math.prod(old[: split.axis]) * split.groups
    outer = 1
    for axis, length in enumerate(new):
        if not (outer and runs) or runs % outer:
            return None
        if length % (runs // outer * count) == 0:
            return Split(axis, runs // outer)
        outer *= length
    return None
