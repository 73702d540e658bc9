"""Reading and writing whole models."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ipusim._files import PathLike, atomic_path
from ipusim._frontends.onnx.reading import load_proto
from ipusim._graphcore.errors import as_popart_errors, popart_exception

_SAVED_EXTERNALLY: dict[str, Path] = {}


def read_proto(modelProtoOrFilename: Any) -> onnx.ModelProto:
    with as_popart_errors():
        return load_proto(with_external_data(modelProtoOrFilename))


def with_external_data(source: Any) -> Any:
    """The source, or its model with the data that this process has saved externally put back.

    PopART stores such paths as they were given. A model from elsewhere may name only files beside
    it, which the ONNX reader sees to.
    """
    if not _SAVED_EXTERNALLY:
        return source
    try:
        model = onnx.load_from_string(
            source if isinstance(source, bytes) else Path(source).read_bytes()
        )
    except (DecodeError, OSError, TypeError):
        return source
    found = False
    for tensor in model.graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if path := _SAVED_EXTERNALLY.get(place.get("location", "")):
            try:
                data = np.fromfile(
                    path, np.uint8, int(place["length"]), offset=int(place["offset"])
                )
            except (KeyError, OSError, ValueError) as error:
                raise popart_exception(
                    f"Cannot read {tensor.name!r} from {path}: {error}"
                ) from None
            tensor.raw_data, tensor.data_location, found = data.tobytes(), tensor.DEFAULT, True
            tensor.ClearField("external_data")
    return model if found else source


def write_bytes(path: PathLike, data: bytes) -> None:
    with as_popart_errors(), atomic_path(path) as scratch:
        scratch.write_bytes(data)


def save_externally(model: onnx.ModelProto, ids: Iterable[str], path: PathLike) -> None:
    """Move the data of some initializers to the end of a file."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    ids = list(dict.fromkeys(ids))
    for id in ids:
        if id not in tensors or tensors[id].data_location == onnx.TensorProto.EXTERNAL:
            raise popart_exception(f"Tensor {id!r} is not an initializer stored in the model.")
    data = bytearray(Path(path).read_bytes() if Path(path).is_file() else b"")
    places = []
    for id in ids:
        raw = onnx.numpy_helper.to_array(tensors[id]).tobytes()
        places.append({"location": os.fspath(path), "offset": len(data), "length": len(raw)})
        data += raw
    write_bytes(path, bytes(data))
    _SAVED_EXTERNALLY[os.fspath(path)] = Path(path).absolute()
    for id, place in zip(ids, places, strict=True):
        tensor = tensors[id]
        entries = [onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()]
        tensor.CopyFrom(
            onnx.TensorProto(
                name=id,
                dims=tensor.dims,
                data_type=tensor.data_type,
                data_location=onnx.TensorProto.EXTERNAL,
                external_data=entries,
            )
        )
