"""The file that stands for a saved executable."""

import json
from pathlib import Path
from typing import NamedTuple

from ipusim._files import PathLike, write_text
from ipusim.poptorch._errors import Error

_FORMAT = "ipusim.poptorch executable"


class Executable(NamedTuple):
    hash: str  # of the program
    rng_state: list[int] | None


def write(filename: PathLike, executable: Executable) -> None:
    path = _path(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps({"format": _FORMAT, "version": 1, **executable._asdict()}))


def read(filename: PathLike) -> Executable:
    try:
        stored = json.loads(_path(filename).read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError(f"its format is {stored['format']}")
        return Executable(stored["hash"], stored.get("rng_state"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Error(f"Cannot read {filename} as `save` writes it: {error!r}.") from None


def _path(filename: PathLike) -> Path:
    path = Path(filename)
    return path / "model.poptorch" if path.is_dir() else path
