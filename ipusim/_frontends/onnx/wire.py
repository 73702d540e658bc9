"""Parses a model file without letting protobuf copy the weights.

Protobuf would hold the file, its own copy and then the arrays. Here the bytes of each initializer
are read straight into the buffer that the device will use, and protobuf gets only the rest.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ipusim._frontends.onnx.weights import aligned_bytes

_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_PATH_TO_WEIGHTS = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)


def parse_model(file: BinaryIO) -> tuple[onnx.ModelProto, list[np.ndarray | None]]:
    """The model without its initializers' `raw_data`, and that data for each initializer."""
    model = onnx.ModelProto()
    buffers: list[np.ndarray | None] = []
    graph_field, initializer_field, data_field = _PATH_TO_WEIGHTS
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    for graph_end in _descend(file, end, graph_field, model):
        model.graph.SetInParent()
        for tensor_end in _descend(file, graph_end, initializer_field, model.graph):
            buffer = None
            for data_end in _descend(file, tensor_end, data_field, model.graph.initializer.add()):
                buffer = read_bytes(file, data_end - file.tell())
            buffers.append(buffer)
    return model, buffers


def read_bytes(file: BinaryIO, count: int) -> np.ndarray:
    buffer = aligned_bytes(count)
    if file.readinto(buffer) != count:  # type: ignore[attr-defined]
        raise DecodeError("the file ends early")
    return buffer


def _descend(
    file: BinaryIO,
    end: int,
    wanted: int,
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
) -> Iterator[int]:
    """Stops at each occurrence of the field `wanted`, giving its end; merges the other fields."""
    while (start := file.tell()) < end:
        number, kind = divmod(_varint(file), 8)
        if kind not in (0, _LENGTH_DELIMITED, *_FIXED_WIDTHS) or number == 0:
            raise DecodeError("it is not a protocol buffer")
        length = _FIXED_WIDTHS.get(kind) or _varint(file)
        field_end = file.tell() + (length if kind else 0)
        if field_end > end:
            raise DecodeError("a field runs past the end")
        if number == wanted and kind == _LENGTH_DELIMITED:
            yield field_end
        else:
            file.seek(start)
            message.MergeFromString(file.read(field_end - start))


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise DecodeError("the file ends early")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("it is not a protocol buffer")
