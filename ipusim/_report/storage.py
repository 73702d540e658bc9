"""Reports as versioned JSON. The types of the fields are the schema, which msgspec checks.

An unknown field is passed over, and a missing one takes its default.
"""

import dataclasses
import functools
import inspect
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ipusim._files import PathLike
from ipusim._report.prediction import Prediction
from ipusim.ir.errors import Error

FORMAT = "ipusim-report"
VERSION = 1
# Written for scripts that read the file. Loading works them out again, and checks these four.
_HEADLINES = ("fits", "peak_tile_bytes", "cycles", "seconds")
_DERIVED = (
    *(*_HEADLINES, "verdict", "margin_bytes", "samples_per_second"),
    *("total_bytes", "rough_share", "bubble", "utilisation", "pod_utilisation"),
)
_MOST_DIGITS = 100  # so that no product of a file's numbers overflows a float
_LARGEST_NUMBER = 10.0**_MOST_DIGITS
_NUMBERS = {
    int: Annotated[int, msgspec.Meta(ge=0)],
    float: Annotated[float, msgspec.Meta(ge=0, le=_LARGEST_NUMBER)],
}


def to_json(report: Prediction) -> str:
    derived = {name: getattr(report, name) for name in _DERIVED}
    derived["seconds_range"] = [x if math.isfinite(x) else None for x in report.seconds_range]
    entries = {"format": FORMAT, "version": VERSION, **derived, **_encoded(report)}
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def load(cls: type, path: PathLike) -> Any:
    name = os.fspath(path)
    try:
        # msgspec's own parser refuses a BOM, UTF-16 and the surrogates of an odd file name.
        data = json.loads(Path(path).expanduser().read_bytes(), parse_int=_integer)
    except OSError as error:
        raise Error(f"Cannot read {name}: {error.strerror or error}.") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is not a saved report: it is not whole JSON ({error}).") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise Error(f'{name} is not a saved report. Make one with report.save("report.json").')
    if data.get("version") != VERSION:
        raise Error(
            f"{name} has report format version {data.get('version')!r}, and this ipusim reads "
            f"version {VERSION}. Make the report again."
        )
    try:
        report = _restored(msgspec.convert(data, _schema(cls)))
        _check(report, data)
    except (msgspec.ValidationError, UnicodeError, Error) as error:
        raise Error(
            f"{name} is damaged: {str(error).rstrip('.')}. Make the report again."
        ) from None
    return report


def _integer(digits: str) -> int | float:
    """msgspec bounds integers only within 64 bits, but refuses a float in the place of one."""
    return int(digits) if len(digits) <= _MOST_DIGITS else float(digits)


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    """The stored fields of a dataclass or a named tuple. Any other type has none."""
    if not dataclasses.is_dataclass(kind) and not hasattr(kind, "_fields"):
        return {}
    return {name: each for name, each in typing.get_type_hints(kind).items() if name[0] != "_"}


def _encoded(value: Any) -> Any:
    kind: type = type(value)
    if fields := _fields(kind):
        return {name: _encoded(getattr(value, name)) for name in fields}
    return [_encoded(item) for item in value] if isinstance(value, tuple) else value


@functools.cache
def _schema(kind: Any) -> Any:
    """`kind` with a struct for each record, since msgspec reads a named tuple only from a list."""
    if fields := _fields(kind):
        # The keywords of an extended row all have defaults.
        base = next((each for each in kind.__mro__ if "_fields" in vars(each)), kind)
        parameters = inspect.signature(base).parameters
        entries = [
            (name, _schema(each), msgspec.NODEFAULT)
            if name in parameters and parameters[name].default is inspect.Parameter.empty
            else (name, _schema(each), msgspec.UNSET)
            for name, each in fields.items()
        ]
        return msgspec.defstruct(kind.__name__, entries, kw_only=True, namespace={"_record": kind})
    if container := typing.get_origin(kind):
        generic: Any = typing.Union if container is types.UnionType else container
        return generic[tuple(map(_schema, typing.get_args(kind)))]
    return _NUMBERS.get(kind, kind)


def _restored(value: Any) -> Any:
    """`value` with each struct turned into its record, which supplies the defaults."""
    if hasattr(value, "_record"):
        stored = msgspec.structs.asdict(value).items()
        return value._record(**{name: _restored(x) for name, x in stored if x is not msgspec.UNSET})
    return tuple(map(_restored, value)) if isinstance(value, tuple) else value


def _check(report: Prediction, data: dict[str, Any]) -> None:
    def require(condition: object, problem: str) -> None:
        if not condition:
            raise Error(problem)

    require(report.ipus and report.replicas, "it describes no IPU")
    for index, ipu in enumerate(report.ipus):
        sizes = {len(ipu.tile_bytes), len(ipu.always_live_bytes), report.target.tiles}
        require(ipu.index == index and len(sizes) == 1, f"IPU {index} has the wrong tiles")
        fullest = ipu.tile_bytes[ipu.fullest_tile : ipu.fullest_tile + 1]
        held = sum(use.on_fullest_tile for use in ipu.memory)
        require(fullest == (ipu.peak_tile_bytes,) == (held,), f"IPU {index}'s bytes do not add up")
        require(ipu.peak_step < max(1, len(report.steps)), f"IPU {index} peaks at no step")
        is_whole = all(each.tensor < len(ipu.tensors) for each in ipu.lifetimes)
        require(is_whole, f"IPU {index} names a tensor that it lacks")
    rows: tuple[Any, ...] = (*report.steps, *report.timeline, *report.stages, *report.ops)
    require(all(row.ipu < len(report.ipus) for row in rows), "it names an IPU that it lacks")
    require(sum(op.cycles for op in report.ops) == report.cycles, "its cycles do not add up")
    for name in _HEADLINES:
        stated, actual = data.get(name), getattr(report, name)
        is_number = isinstance(stated, int | float) and abs(stated) <= _LARGEST_NUMBER
        require(is_number and math.isclose(stated, actual), f"{name} disagrees with its parts")  # type: ignore[arg-type]
