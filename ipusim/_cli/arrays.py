"""Arrays in and out of NumPy's files. Nothing is unpickled."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipusim._files import atomic_path
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"


def read_inputs(entries: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """The arrays of `FILE.npz`, `NAME=FILE.npy` and `FILE.npy` entries, for inputs `names`."""
    inputs: dict[str, np.ndarray] = {}
    for entry in entries:
        name, path = _split(entry, names)
        content = _read(path)
        if name is not None and isinstance(content, dict):
            if name not in content and len(content) != 1:
                raise Error(f"{path} holds no array {name!r}, but: {', '.join(content) or 'none'}.")
            content = content[name] if name in content else content.popitem()[1]
        if isinstance(content, dict) and list(content) == ["arr_0"] and "arr_0" not in names:
            content = content["arr_0"]  # what np.savez calls an array that was given no name
        if not isinstance(content, dict):
            content = {name or _input_for(path, names): content}
        if repeated := content.keys() & inputs.keys():
            raise Error(f"Input {min(repeated)!r} is given twice, the second time by {path}.")
        inputs |= content
    return inputs


def _split(entry: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Names and paths may both hold an equals sign."""
    named = [name for name in names if entry.startswith(f"{name}=")]
    if Path(entry).expanduser().exists() or "=" not in entry:
        return None, Path(entry).expanduser()
    name = max(named, key=len, default=entry.partition("=")[0])
    return name, Path(entry[len(name) + 1 :]).expanduser()


def _input_for(path: Path, names: Sequence[str]) -> str:
    alike = [name for name in names if name.lower() == path.stem.lower()]
    for candidates in (names, alike, [name for name in alike if name == path.stem]):
        if len(candidates) == 1:
            return candidates[0]
    raise Error(
        f"Cannot tell which input {path} is for. Write NAME={path}, where NAME is one of: "
        f"{', '.join(names) or '(the model has none)'}."
    )


def _read(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            is_numpy = file.read(len(_NPY_MAGIC)).startswith((_NPY_MAGIC, _ZIP_MAGIC))
            file.seek(0)
            loaded = np.load(file, allow_pickle=False) if is_numpy else None
            if isinstance(loaded, np.lib.npyio.NpzFile):
                loaded = {n: loaded[n] for n in loaded.files if not n.startswith("__MACOSX/")}
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # a damaged file fails in zipfile, zlib, the tokenizer or NumPy
        if "allow_pickle" in str(error):
            raise Error(
                f"{path} holds Python objects, which ipusim does not unpickle. Save arrays of "
                "numbers with np.save or np.savez."
            ) from None
        raise Error(f"{path} is damaged or cut short: {error}") from None
    arrays = loaded.values() if isinstance(loaded, dict) else [loaded]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        raise Error(f"{path} is not a .npy or .npz file. Save arrays with np.save or np.savez.")
    return loaded  # type: ignore[return-value]


def flatten(outputs: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Outputs as arrays that a .npy file can hold. A sequence `s` becomes `s.0`, `s.1`, ..."""
    for name, value in outputs.items():
        if isinstance(value, list):
            yield from flatten({f"{name}.{index}": item for index, item in enumerate(value)})
        elif value is not None:
            array = np.asarray(value)
            if array.dtype.type.__module__ != "numpy":  # such as bfloat16; widening loses nothing
                array = array.astype(np.float32 if is_float(array.dtype) else np.int8)
            yield name, array


def write_outputs(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez takes names as keywords, so it cannot save an array called "file".
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
