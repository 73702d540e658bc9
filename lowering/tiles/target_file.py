"""Targets described by a small TOML file."""

import dataclasses
import os
import tomllib
from pathlib import Path
from typing import Any

from ipusim.ir.errors import Error, suggest
from ipusim.lowering.tiles.targets import Target, preset

VERSION = 1
_MAX_FILE_BYTES = 1 << 16


def load_target(path: str | os.PathLike[str]) -> Target:
    """Read a target: any fields of `Target`, over those of the preset that `base` names."""
    path = Path(path)
    table = _read_table(path)
    version = table.pop("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise Error(f"{path}: version is {version!r}, but this ipusim reads version {VERSION}.")
    base = table.pop("base", "gc200")
    if not isinstance(base, str):
        raise Error(f'{path}: base must name a target, as in base = "gc200", not {base!r}.')
    fields = [field.name for field in dataclasses.fields(Target)]
    for key, value in table.items():
        if isinstance(value, dict):
            raise Error(f"{path}: a target file has no sections. Remove the line [{key}].")
        if key not in fields:
            raise Error(f"{path}: unknown key {key!r}. {suggest(key, [*fields, 'base'])}")
    try:
        return dataclasses.replace(preset(base), **{"name": path.stem, **table})
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _read_table(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(f"Cannot read the target file {path}: {reason}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise Error(f"{path} is too large to be a target file.")
    try:
        table = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid TOML: {error}.") from None
    if not table:
        raise Error(f"{path} is empty. Give it at least one key, such as tiles = 1472.")
    return table
