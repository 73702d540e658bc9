"""Reads a model from a path, bytes or a message, as a graph and its weights."""

import contextlib
import functools
import io
import math
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ipusim._frontends.onnx import literals, wire
from ipusim._frontends.onnx.external import external_reader, is_external
from ipusim._frontends.onnx.weights import Weight
from ipusim._operators import limits, protos
from ipusim._operators.node import check_shape
from ipusim._operators.values import numpy_dtype
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

Source = str | os.PathLike[str] | bytes | BinaryIO | onnx.ModelProto
Stored = tuple[onnx.ModelProto, dict[str, Weight]]


_READ_AT_ONCE = 2**28
"""External weights beyond this many bytes stay on disk until a run: a report needs only shapes."""

_LOOKALIKES: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with 'git lfs pull'",
    b"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint or a .npz file",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x93NUMPY": "it is a NumPy array",
    (b"<!", b"<html"): "it is a web page, so the download may have failed",
    (b"\xef\xbb\xbf", b"\xff\xfe"): "it starts with a byte-order mark, so it was saved as text",
    (b"ir_version", b"{", b"<"): "it is text. Save it in ONNX's binary form, as a .onnx file",
}


class Parsed(NamedTuple):
    """A model, with the raw bytes of each initializer beside it if they have been taken out."""

    model: onnx.ModelProto
    buffers: list[np.ndarray | None]
    path: Path | None
    label: str


def read_model(source: Source) -> Stored:
    """A copy of the model whose main graph has no initializers, and those by name."""
    return separate(parse(source))


def parse(source: Source) -> Parsed:
    source = _expanded(source)
    if isinstance(source, onnx.ModelProto):
        return Parsed(source, [None] * len(source.graph.initializer), None, _label(source))
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    return Parsed(*_parse(source), path, _label(source))


def separate(parsed: Parsed) -> Stored:
    whole, buffers, path, label = parsed
    # A copy, since protobuf frees nothing of a message until all of it goes.
    model, tensors = _without_weights(whole), whole.graph.initializer
    constants = literals.find(whole)
    if not model.HasField("graph") or not model.opset_import:
        missing = "opset" if model.HasField("graph") else "graph"
        raise Error(f"{label} is not a whole ONNX model: it has no {missing}")

    weights: dict[str, Weight] = {}
    external = sum(math.prod(t.dims) * _bits(t) // 8 for t in tensors if is_external(t))
    for tensor, buffer in zip(tensors, buffers, strict=True):
        if tensor.name in weights:
            raise Error(f"The model has two initializers named {tensor.name!r}")
        weight = _weight(tensor, buffer, path)
        stays_on_disk = is_external(tensor) and external > _READ_AT_ONCE
        weights[tensor.name] = weight if stays_on_disk else Weight.of(weight.read())
    for sparse in model.graph.sparse_initializer:
        weights[sparse.values.name] = Weight.of(protos.to_dense(sparse))
    model.graph.ClearField("sparse_initializer")
    for tensor in _inner_tensors(model):
        if is_external(tensor):
            array = _weight(tensor, None, path).read()
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    literals.separate(whole.graph, model.graph, weights)
    literals.record(model, constants)
    return model, weights


def _expanded(source: Source) -> Source:
    return os.path.expanduser(source) if isinstance(source, str | os.PathLike) else source


def _label(source: Source) -> str:
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "The input"


def _parse(source: Any) -> tuple[onnx.ModelProto, list[np.ndarray | None]]:
    try:
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
                return wire.parse_model(file if regular else io.BytesIO(file.read(2**31)))
        data = source.read() if hasattr(source, "read") else source
        if not isinstance(data, bytes | bytearray | memoryview):
            raise Error(
                f"A model is a path, bytes or an onnx.ModelProto, not a {type(source).__name__}"
            )
        return wire.parse_model(io.BytesIO(data))
    except OSError as error:
        raise Error(f"Cannot read {_label(source)}: {error.strerror or error}") from None
    except (DecodeError, ValueError) as error:
        if "depth" in str(error).lower():
            raise Error(_too_deep()) from None
        raise Error(
            f"{_label(source)} is not an ONNX model, or is truncated: {_cause(source) or error}"
        ) from None


def _cause(source: Any) -> str | None:
    """What a file that is no model really is, if its first bytes tell."""
    start = source if isinstance(source, bytes) else b""
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        with contextlib.suppress(OSError), open(source, "rb") as file:
            start = file.read(64)
    return next((cause for magic, cause in _LOOKALIKES.items() if start.startswith(magic)), None)


def _too_deep() -> str:
    return f"The model's subgraphs nest past the limit of {limits.NESTING} levels"


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto(ir_version=model.ir_version)
    copy.opset_import.extend(model.opset_import)
    copy.metadata_props.extend(model.metadata_props)
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if model.HasField(field):  # type: ignore[arg-type]
            setattr(copy, field, getattr(model, field))
    if protos.nesting(model.graph.node) > limits.NESTING:
        raise Error(_too_deep())
    copy.functions.extend(model.functions)
    if model.HasField("graph"):
        copy.graph.name = str(model.graph.name)
        for field in ("node", "input", "output", "sparse_initializer", "metadata_props"):
            getattr(copy.graph, field).extend(getattr(model.graph, field))
    return copy


def _inner_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The tensors in attributes and subgraphs."""
    for owner in (model.graph, *model.functions):
        for node in protos.all_nodes(owner.node):
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
            for graph in protos.subgraphs(node):
                yield from graph.initializer


def _dtype(tensor: onnx.TensorProto) -> np.dtype:
    try:
        check_shape(tensor.dims)
        if min(tensor.dims, default=0) < 0:
            raise Error(f"its shape is {list(tensor.dims)}")
        return numpy_dtype(tensor.data_type)
    except Error as error:
        raise Error(f"Tensor {tensor.name!r} cannot be read: {error}") from None


def _bits(tensor: onnx.TensorProto) -> int:
    dtype = _dtype(tensor)
    if dtype.itemsize > 1 or dtype == np.bool_:
        return 8 * dtype.itemsize
    return (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits


def _weight(tensor: onnx.TensorProto, buffer: np.ndarray | None, path: Path | None) -> Weight:
    dtype, shape, bits = _dtype(tensor), tuple(tensor.dims), _bits(tensor)
    size = -(-math.prod(shape) * bits // 8)
    read: Callable[[], np.ndarray]
    if is_external(tensor):
        read = external_reader(tensor, size, path)
    elif buffer is None:
        return Weight.of(protos.to_array(tensor))
    elif buffer.size == size:
        read = buffer.view
    else:
        raise Error(
            f"Tensor {tensor.name!r} has {buffer.size:,} bytes, "
            f"but its shape and type need {size:,}"
        )
    if bits >= 8:
        return Weight(shape, dtype, lambda: read().view(dtype).reshape(shape))
    packed = functools.partial(onnx.TensorProto, dims=shape, data_type=tensor.data_type)
    return Weight(shape, dtype, lambda: protos.to_array(packed(raw_data=read().tobytes())))
