"""Initializers that lie in files of their own.

A model may name any path, so only two kinds of file are read: those in the model's folder, and
those that this process wrote. Only the second kind is ever written again.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ipusim._files import PathLike, atomic_path
from ipusim._frontends.onnx.external import is_external
from ipusim._graphcore.errors import as_popart_errors, popart_exception
from ipusim._operators import protos

_WRITTEN: dict[str, Path] = {}  # by the location as it was given, which is what a model holds


@dataclass(frozen=True)
class Place:
    location: str
    path: Path
    offset: int
    length: int

    @property
    def is_ours(self) -> bool:
        return self.path in _WRITTEN.values()

    def read(self, id: str) -> np.ndarray:
        try:
            size = self.path.stat().st_size
            if not 0 <= self.offset <= self.offset + self.length <= size:
                raise ValueError(f"it has {size:,} bytes, too few for the offset and the length")
            return np.fromfile(self.path, np.uint8, self.length, offset=self.offset)
        except (OSError, ValueError) as error:
            raise popart_exception(f"Cannot read {id!r} from {self.path}: {error}") from None

    def tensor(self, id: str, array: np.ndarray, location: str | None = None) -> onnx.TensorProto:
        """What stands for `array` in a model."""
        entries = {
            "location": location or self.location,
            "length": self.length,
            "offset": self.offset,
        }
        return onnx.TensorProto(
            name=id,
            dims=array.shape,
            data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": str(x)} for key, x in entries.items()],
        )


def place_of(tensor: onnx.TensorProto, model_path: Path | None) -> Place | None:
    """None if the tensor is inside the model, or is one for the ONNX reader to find or refuse."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = (entries.get(key, "") for key in ("location", "offset", "length"))
    if not is_external(tensor) or not length.isdecimal() or not (offset or "0").isdecimal():
        return None
    path = _WRITTEN.get(location)
    if model_path is not None and "\0" not in location:
        # PopART takes a relative path from the working directory, and ONNX from the model.
        for each in map(real_path, (location, model_path.parent / location)):
            if os.path.isfile(each) and each.is_relative_to(real_path(model_path.parent)):
                path = each
    return Place(location, path, int(offset or 0), int(length)) if path else None


def real_path(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def write_file(
    location: str, path: Path, arrays: Mapping[str, np.ndarray], kept: bytes = b""
) -> dict[str, Place]:
    """Replace a file by the bytes that are `kept` and then the arrays, and say where each lies."""
    places = {}
    with as_popart_errors(), atomic_path(path) as scratch, open(scratch, "wb") as file:
        file.write(kept)
        for id, array in arrays.items():
            places[id] = Place(location, path, file.tell(), array.nbytes)
            file.write(array.tobytes())
    _WRITTEN[location] = path
    return places


def update_file(path: Path, arrays: Mapping[str, np.ndarray], places: Mapping[str, Place]) -> None:
    """Put new values at their places. The rest stays, since another model may point to it."""
    with as_popart_errors(), atomic_path(path) as scratch:
        scratch.write_bytes(path.read_bytes() if path.is_file() else b"")
        with open(scratch, "rb+") as file:
            for id, array in arrays.items():
                file.seek(places[id].offset)
                file.write(array.tobytes())


def save_externally(model: onnx.ModelProto, ids: Iterable[str], filename: PathLike) -> None:
    """Move some initializers to a file, after any of the model's that it holds already."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    arrays = {}
    for id in ids:
        if id not in tensors or is_external(tensors[id]):
            raise popart_exception(f"Tensor {id!r} is not an initializer stored in the model.")
        arrays[id] = protos.to_array(tensors[id])
    path = real_path(filename)
    places = filter(None, (place_of(tensor, None) for tensor in tensors.values()))
    is_in_use = path.is_file() and any(place.path == path for place in places)
    kept = path.read_bytes() if is_in_use else b""
    for id, place in write_file(os.fspath(filename), path, arrays, kept).items():
        tensors[id].CopyFrom(place.tensor(id, arrays[id]))
