"""Checkpoints: a pytree of arrays in one safetensors file.

Tensors are named by their path in the tree, joined by "/". The header's metadata holds the format
version and a manifest with each tensor's type, shape and checksum. Version 1 stored bfloat16 and
FP8 as bytes with one more axis. Those bytes are the same in version 2, so one reader serves both.
"""

import contextlib
import dataclasses
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from ipusim._files import PathLike, atomic_path
from ipusim.ir.errors import Error, suggest

FORMAT = "ipusim-checkpoint"
VERSION = 2

_PYTHON_SCALARS = (bool, int, float, complex)
# The types that safetensors has. Others are stored as their bytes, with one more axis.
_NATIVE_TYPES = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64", "complex64"]
    + [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)


class CheckpointError(Error):
    """A checkpoint is unreadable, damaged, or does not match what it is restored into."""


@dataclasses.dataclass(frozen=True)
class _Manifest:
    tensors: dict[str, dict[str, Any]]
    metadata: dict[str, Any]
    places: dict[str, range]  # of each tensor's bytes in the file


def save(tree: Any, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
    """Write `tree`, and `metadata` that JSON can hold. `path` never holds a partial file."""
    tensors, entries = {}, {}
    for name, leaf in _named_leaves(tree)[0].items():
        dtype, shape = _type_of(name, leaf)
        tensors[name] = _to_stored(leaf)
        entries[name] = {"dtype": dtype, "shape": shape, "crc32": _checksum(tensors[name])}
    try:
        manifest = json.dumps({"tensors": entries, "metadata": dict(metadata or {})})
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"A checkpoint's metadata must be plain JSON: {error}.") from error
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "manifest": manifest,
        "manifest_crc32": str(zlib.crc32(manifest.encode())),
    }
    with atomic_path(path) as scratch:
        try:
            safetensors.numpy.save_file(tensors, scratch, metadata=header)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def restore(path: PathLike, like: Any) -> Any:
    """Read a tree with the structure, shapes and types of `like`, whose values are not used."""
    wanted, structure = _named_leaves(like)
    with _opened(path) as (file, manifest):
        _check_match(path, wanted, manifest)
        leaves = [
            _from_stored(_read_bytes(path, file, name, manifest, leaf), leaf)
            for name, leaf in wanted.items()
        ]
    return structure.unflatten(leaves)


def read_types(path: PathLike) -> dict[str, tuple[list[int], str]]:
    """The shape and type of each tensor."""
    with _opened(path) as (_, manifest):
        return {name: (x["shape"], x["dtype"]) for name, x in manifest.tensors.items()}


def _named_leaves(tree: Any) -> tuple[dict[str, Any], Any]:
    entries, structure = jax.tree_util.tree_flatten_with_path(tree)
    leaves = {}
    for path, leaf in entries:
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
        # Keys that contain a slash can spell the same name as a nested path.
        while name in leaves or name == "__metadata__":
            name += "'"
        leaves[name] = leaf
    return leaves, structure


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _type_of(name: str, leaf: Any) -> tuple[str, list[int]]:
    if type(leaf) in _PYTHON_SCALARS:
        leaf = np.asarray(leaf)
    if _is_key(leaf):
        return str(leaf.dtype), list(leaf.shape)
    dtype = getattr(leaf, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise CheckpointError(
            f"{name!r} is {type(leaf).__name__ if dtype is None else dtype}; "
            "a checkpoint holds only numeric arrays and numbers."
        )
    return np.dtype(dtype).name, list(leaf.shape)


def _to_stored(leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
    if array.dtype.name in _NATIVE_TYPES:
        return array
    return _bytes_of(array).reshape(*array.shape, array.dtype.itemsize)


def _array_type(like: Any) -> tuple[np.dtype, tuple[int, ...]]:
    if _is_key(like):
        like = jax.eval_shape(jax.random.key_data, like)
    elif type(like) in _PYTHON_SCALARS:
        like = np.asarray(like)
    return np.dtype(like.dtype).newbyteorder("="), tuple(like.shape)


def _from_stored(stored: np.ndarray, like: Any) -> Any:
    dtype, shape = _array_type(like)
    array = stored.view(dtype).reshape(shape)
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=_key_implementation(like))
    if type(like) in _PYTHON_SCALARS:
        return array.item()
    # JAX would narrow a 64-bit array, so that one stays with NumPy.
    if isinstance(like, np.ndarray | np.generic) or jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return array
    return jnp.asarray(array)


def _key_implementation(like: Any) -> Any:
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), like)
    return found[0]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _checksum(stored: np.ndarray) -> int:
    return zlib.crc32(_bytes_of(stored).data)


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[tuple[BinaryIO, _Manifest]]:
    location = Path(path).expanduser()
    if not location.is_file():
        raise CheckpointError(f"There is no checkpoint file at {os.fspath(path)}.")
    try:
        # safetensors checks the layout, but cannot hand FP8 to NumPy, so the bytes are read here.
        with safetensors.safe_open(location, framework="numpy"), open(location, "rb") as file:
            yield file, _read_manifest(path, *_read_header(file))
    except OSError as error:
        raise CheckpointError(f"Cannot read {os.fspath(path)}: {error}.") from error
    except safetensors.SafetensorError as error:
        cut = _first_cut_tensor(location)
        cause = f"it ends before tensor {cut!r} does" if cut else f"it cannot be parsed ({error})"
        raise _damaged(path, cause) from error


def _read_header(file: BinaryIO) -> tuple[dict[str, str], dict[str, range]]:
    """A safetensors file's metadata, and where each tensor lies."""
    size = min(int.from_bytes(file.read(8), "little"), 100_000_000)
    entries = json.loads(file.read(size))
    metadata = entries.pop("__metadata__", None) or {}
    return metadata, {
        name: range(*(8 + size + offset for offset in entry["data_offsets"]))
        for name, entry in entries.items()
    }


def _first_cut_tensor(location: Path) -> str | None:
    """The tensor in which a truncated file stops. safetensors only says that it is short."""
    size = location.stat().st_size
    try:
        with open(location, "rb") as file:
            ends = sorted((place.stop, name) for name, place in _read_header(file)[1].items())
        return next((name for end, name in ends if end > size), None)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None


def _read_manifest(
    path: PathLike, header: Mapping[str, str], places: dict[str, range]
) -> _Manifest:
    if header.get("format") != FORMAT:
        raise CheckpointError(f"{os.fspath(path)} is a safetensors file but no ipusim checkpoint.")
    if header.get("version") not in ("1", str(VERSION)):
        raise CheckpointError(
            f"{os.fspath(path)} has checkpoint format version {header.get('version')}, and this "
            f"ipusim reads up to {VERSION}. Restore it with the release that wrote it."
        )
    text = header.get("manifest", "")
    if header.get("manifest_crc32") != str(zlib.crc32(text.encode())):
        raise _damaged(path, "its list of tensors fails its checksum")
    try:
        content = json.loads(text)
        tensors = {
            name: {key: entry[key] for key in ("dtype", "shape", "crc32")}
            for name, entry in content["tensors"].items()
        }
        return _Manifest(tensors, dict(content["metadata"]), places)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(path, "its list of tensors is malformed") from error


def _check_match(path: PathLike, wanted: Mapping[str, Any], manifest: _Manifest) -> None:
    def mismatch(cause: str) -> CheckpointError:
        return CheckpointError(
            f"Checkpoint {os.fspath(path)} does not match: {cause} "
            "Restore it with the model and optimizer that saved it."
        )

    surplus = [name for name in manifest.tensors if name not in wanted]
    for name, leaf in wanted.items():
        if name not in manifest.tensors:
            hint = f" It has others instead. {suggest(name, surplus)}" if surplus else ""
            raise mismatch(f"it has no tensor {name!r}.{hint}")
        entry, (dtype, shape) = manifest.tensors[name], _type_of(name, leaf)
        if (entry["dtype"], entry["shape"]) != (dtype, shape):
            raise mismatch(
                f"tensor {name!r} was saved as {entry['dtype']}{entry['shape']}, "
                f"but {dtype}{shape} is expected."
            )
    if surplus:
        raise mismatch(f"it holds a tensor {surplus[0]!r} that is not expected.")


def _read_bytes(
    path: PathLike, file: BinaryIO, name: str, manifest: _Manifest, like: Any
) -> np.ndarray:
    dtype, shape = _array_type(like)
    place = manifest.places.get(name)
    if place is None or len(place) != math.prod(shape) * dtype.itemsize:
        raise _damaged(path, f"tensor {name!r} is missing or has the wrong size")
    file.seek(place.start)
    stored = np.fromfile(file, np.uint8, len(place))
    if _checksum(stored) != manifest.tensors[name]["crc32"]:
        raise _damaged(path, f"tensor {name!r} fails its checksum")
    return stored


def _damaged(path: PathLike, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{os.fspath(path)} is damaged or is no checkpoint: {cause}. Restore another copy."
    )
