"""`Options` as flags, one for each field."""

import argparse
import dataclasses
import re
import typing
from collections.abc import Callable
from typing import Any

from ipusim._core.options import COLLECTIVES, OFFLOADABLE, Options
from ipusim.ir.errors import Error

_PREFIX = "option_"
_NOT_FLAGS = ("passes",)  # Python functions


def _number(text: str) -> Any:
    """A number if it is one. Anything else is left for `Options` to refuse by name."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _list(text: str) -> tuple[Any, ...]:
    return tuple(_number(part.strip()) for part in text.split(",") if part.strip())


def _settings(text: str) -> dict[str, str]:
    pairs = (str(part).partition("=") for part in _list(text))
    return {name: state for name, _, state in pairs}


def _switches(text: str) -> dict[str, Any]:
    states = {"on": True, "off": False}
    return {name: states.get(state, state) for name, state in _settings(text).items()}


# The fields that are not one number, word or switch: how each is written, and its reader.
_COMPOUND: dict[str, tuple[str, Callable[[str], Any]]] = {
    "offload": (",".join(OFFLOADABLE), _list),
    "stage_cuts": ("FRACTION,...", _list),
    "matmul_serialization": ("AXIS,FACTOR", _list),
    "pattern_switches": ("PATTERN=on|off,...", _switches),
    "overlap_streams": ("STREAM=MODE,...", _settings),
    "merged_collectives": (",".join(COLLECTIVES), _list),
    "merge_updates": ("none|all|[RULE,]BYTES", lambda x: _list(x) if "," in x else _number(x)),
    "dump_dir": ("FOLDER", str),
    "cache_dir": ("FOLDER", str),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="a name from 'ipusim targets' or a TOML file (gc200)")
    group = parser.add_argument_group("the fields of ipusim.Options, with their defaults")
    kinds = typing.get_type_hints(Options)
    for field in (f for f in dataclasses.fields(Options) if f.name not in _NOT_FLAGS):
        kind, settings = kinds[field.name], dict[str, Any]()
        if field.name in _COMPOUND:
            settings["metavar"], settings["type"] = _COMPOUND[field.name]
        elif kind is bool:
            settings["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(kind) is typing.Literal:
            settings["metavar"] = "|".join(typing.get_args(kind))
        else:
            settings["metavar"], settings["type"] = "N", _number
        default = "" if field.default in (None, ()) else f"({field.default})"
        group.add_argument(flag(field.name), dest=_PREFIX + field.name, help=default, **settings)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = ((name, value) for name, value in vars(arguments).items() if value is not None)
    return {name.removeprefix(_PREFIX): value for name, value in given if name.startswith(_PREFIX)}


def as_flags(options: Options) -> str:
    """The flags that give these options."""
    words = []
    for name, value in options.changed().items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name == "pattern_switches":
            words += [flag(name), ",".join(f"{k}={'on' if on else 'off'}" for k, on in value)]
        elif name == "overlap_streams":
            words += [flag(name), ",".join(map("=".join, value))]
        else:
            words += [flag(name), ",".join(map(str, value if type(value) is tuple else [value]))]
    return " ".join(words)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_shapes(entries: list[str]) -> dict[str, tuple[int, ...]]:
    """Reads `x=8,128`, `x=8x128` and `x=(8, 128)`."""
    shapes = {}
    for entry in entries:
        name, _, written = entry.rpartition("=")
        sizes = [size for size in re.split(r"[,xX\s]+", written.strip("()[] ")) if size]
        if not name.strip() or not all(size.isdecimal() for size in sizes):
            raise Error(f"--shape takes a name and whole numbers, as in x=8,128, not {entry!r}.")
        if name.strip() in shapes:
            raise Error(f"--shape gives {name!r} twice.")
        shapes[name.strip()] = tuple(map(int, sizes))
    return shapes
