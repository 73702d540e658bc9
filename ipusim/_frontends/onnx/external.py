"""Weights that are stored in files beside the model."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from ipusim._frontends.onnx.wire import read_bytes
from ipusim.ir.errors import Error


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_reader(
    tensor: onnx.TensorProto, size: int, model_path: Path | None
) -> Callable[[], np.ndarray]:
    """Checks where the `size` bytes of `tensor` are, and returns a function that reads them."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"Tensor {tensor.name!r} is stored in {location!r}"
    if model_path is None:
        raise Error(f"{what}, which only a model loaded by its path can reach")
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        path = _confined(location, model_path, what)
        found = path.stat()
    except OSError as error:
        raise Error(f"{what}, which cannot be read: {error.strerror}") from None
    except (ValueError, TypeError):
        raise Error(f"{what}, with a malformed location, offset or length") from None
    if not stat.S_ISREG(found.st_mode):
        raise Error(f"{what}, which is not a regular file")
    if length != size:
        raise Error(f"{what} as {length:,} bytes, but its shape and type need {size:,}")
    if not 0 <= offset <= found.st_size - size:
        raise Error(
            f"{what} at bytes {offset:,} to {offset + size:,}, but that file has only "
            f"{found.st_size:,}: is it truncated?"
        )

    def read() -> np.ndarray:
        try:
            with path.open("rb") as file:
                if _identity(os.fstat(file.fileno())) != _identity(found):
                    raise Error(f"{what}, which has changed since the model was loaded")
                file.seek(offset)
                return read_bytes(file, size)
        except OSError as error:
            raise Error(f"{what}, which cannot be read: {error.strerror}") from None

    return read


def _confined(location: str, model_path: Path, what: str) -> Path:
    path = Path(os.path.realpath(model_path.parent / location))
    # A download cache links the model and its data into one store, so the real folder counts too.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if Path(location).is_absolute() or not any(path.is_relative_to(each) for each in folders):
        raise Error(
            f"{what}, outside the model's folder. External weights are read only from inside it, "
            "by a relative path"
        )
    return path


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
