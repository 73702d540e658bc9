"""Sequences, which are Python lists while tracing, and optionals, which are a value or None."""

import numpy as np
import onnx

from ipusim._operators import limits
from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.shapes import split_into
from ipusim._operators.values import Tensor, Value, ints, normalize_axis
from ipusim.ir.errors import Error


def _position(position: Tensor, length: int, *, may_append: bool = False) -> int:
    index = int(position.item())
    if not -length <= index < (length + 1 if may_append else length):
        raise Error(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@operator("SequenceEmpty")
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> list[Tensor]:
    return []


@operator("SequenceConstruct", narrows=False)
def construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@operator("SequenceLength", narrows=False)
def length(sequence: list[Tensor]) -> Tensor:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt", static=["position"], narrows=False)
def element_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(position, len(sequence))]


@operator("SequenceInsert", static=["position"], narrows=False)
def insert(sequence: list[Tensor], x: Tensor, position: Tensor = None) -> list[Tensor]:
    at = len(sequence) if position is None else _position(position, len(sequence), may_append=True)
    return [*sequence[:at], x, *sequence[at:]]


@operator("SequenceErase", static=["position"], narrows=False)
def erase(sequence: list[Tensor], position: Tensor = None) -> list[Tensor]:
    at = _position(np.array(-1) if position is None else position, len(sequence))
    return sequence[:at] + sequence[at + 1 :]


@operator("SplitToSequence", static=["split"], folds=True)
def split_to_sequence(
    node: Node, x: Tensor, split: Tensor = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = normalize_axis(axis, x.ndim)
    if split is not None and split.ndim:
        return split_into(node, x, ints(split), axis)
    each = 1 if split is None else int(split)
    count, rest = divmod(x.shape[axis], each)
    if count > limits.UNROLLED_ITERATIONS:
        raise Error(f"its sequence is past the limit of {limits.UNROLLED_ITERATIONS:,} tensors")
    parts = split_into(node, x, [each] * count + ([rest] if rest else []), axis)
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@operator("ConcatFromSequence", folds=True)
def concat_sequence(node: Node, sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (node.xp.stack if new_axis else node.xp.concatenate)(sequence, axis)


@operator("SequenceMap", narrows=False)
def sequence_map(
    node: Node, sequence: list[Tensor], *others: Value, body: onnx.GraphProto
) -> tuple[list[Tensor], ...]:
    columns = [each if isinstance(each, list) else [each] * len(sequence) for each in others]
    rows = [node.run(body, row) for row in zip(sequence, *columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(body.output)))


@operator("Optional", narrows=False)
def optional(value: Value = None, *, type: onnx.TypeProto | None = None) -> Value:
    return value


@operator("OptionalHasElement", narrows=False)
def has_element(value: Value = None) -> Tensor:
    return np.array(value is not None)


@operator("OptionalGetElement", narrows=False)
def get_element(value: Value = None) -> Value:
    if value is None:
        raise Error("its optional is empty")
    return value
