"""Cuts an op along one of its `split_axes`."""

import math

from ipusim.ir.axes import Axis, Reduce
from ipusim.ir.graph import Op, Shape
from ipusim.ir.ops.movement import Reshape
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
