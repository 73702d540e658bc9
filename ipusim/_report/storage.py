"""Reports as versioned JSON. The types of `Report`'s fields are the schema."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipusim._files import PathLike
from ipusim.ir.errors import Error

if TYPE_CHECKING:
    from ipusim._report.report import Report

FORMAT = "ipusim-report"
VERSION = 1
# Written for scripts that read the file. Loading works them out again, and checks these four.
_HEADLINES = ("fits", "peak_tile_bytes", "cycles", "seconds")
_DERIVED = (*_HEADLINES, "samples_per_second", "total_bytes", "rough_share", "bubble")
_LARGEST_NUMBER = 1e100


class _Malformed(Exception):
    pass


def to_json(report: Report) -> str:
    derived = {name: getattr(report, name) for name in _DERIVED}
    entries = {"format": FORMAT, "version": VERSION, **derived, **_encoded(report)}
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def load(cls: type[Report], path: PathLike) -> Report:
    name = os.fspath(path)
    try:
        data = json.loads(Path(path).expanduser().read_bytes())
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
        report = _decoded(cls, data, "report")
        _check(report, data)
    except (_Malformed, Error) as error:
        raise Error(
            f"{name} is damaged: {str(error).rstrip('.')}. Make the report again."
        ) from None
    return report


@functools.cache
def _fields(record: type) -> dict[str, Any]:
    return {name: kind for name, kind in typing.get_type_hints(record).items() if name[0] != "_"}


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _encoded(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return value._asdict()
    if dataclasses.is_dataclass(value):
        return {name: _encoded(getattr(value, name)) for name in _fields(type(value))}  # type: ignore[arg-type]
    if isinstance(value, tuple) and value and _is_record(value[0]):
        return [_encoded(item) for item in value]
    return value


def _decoded(kind: Any, value: Any, where: str) -> Any:
    if kind in (str, bool) and type(value) is kind:
        return value
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value <= _LARGEST_NUMBER:
        return kind(value)
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):
        return None if value is None else _decoded(inner[0], value, where)
    if container is tuple and isinstance(value, list):
        return tuple(_decoded(inner[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if container is dict and isinstance(value, dict):
        return {key: _decoded(inner[1], item, f"{where}.{key}") for key, item in value.items()}
    if _is_record(kind) and isinstance(value, dict):
        fields = _fields(kind)
        for name in sorted(fields.keys() - value.keys()):
            raise _Malformed(f"{where} has no {name}")
        return kind(**{n: _decoded(k, value[n], f"{where}.{n}") for n, k in fields.items()})
    raise _Malformed(f"{where} cannot be {str(value)[:40]!r}")


def _check(report: Report, data: dict[str, Any]) -> None:
    def require(condition: object, problem: str) -> None:
        if not condition:
            raise _Malformed(problem)

    require(report.ipus and report.replicas, "it describes no IPU")
    for index, ipu in enumerate(report.ipus):
        sizes = {len(ipu.tile_bytes), len(ipu.always_live_bytes), report.target.tiles}
        require(ipu.index == index and len(sizes) == 1, f"IPU {index} has the wrong tiles")
        fullest = ipu.tile_bytes[ipu.fullest_tile : ipu.fullest_tile + 1]
        held = sum(use.on_fullest_tile for use in ipu.memory)
        require(fullest == (ipu.peak_tile_bytes,) == (held,), f"IPU {index}'s bytes do not add up")
        require(ipu.peak_step < max(1, len(report.steps)), f"IPU {index} peaks at no step")
    rows: tuple[Any, ...] = (*report.steps, *report.timeline, *report.stages, *report.ops)
    require(all(row.ipu < len(report.ipus) for row in rows), "it names an IPU that it lacks")
    require(sum(op.cycles for op in report.ops) == report.cycles, "its cycles do not add up")
    for name in _HEADLINES:
        stated, actual = data.get(name), getattr(report, name)
        is_number = isinstance(stated, int | float) and abs(stated) <= _LARGEST_NUMBER
        require(is_number and math.isclose(stated, actual), f"{name} disagrees with its parts")  # type: ignore[arg-type]
