"""The data behind the parts of the profile that its script draws."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from ipusim._report import purposes
from ipusim._report.pages import charts
from ipusim._report.parts import IpuReport, LiveTensor, OpCost
from ipusim._report.prediction import Prediction
from ipusim._report.text import short_source, where
from ipusim._report.units import printable
from ipusim.ir.graph import Origin

Texts = dict[str, Callable[[Any], str]]


class _Columns:
    """Writes tables by column, with each distinct text once. A large model repeats few of them."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}

    def table(self, rows: Sequence[Any], numbers: str, texts: str = "", **made: Any) -> Any:
        readers: Texts = {name: attrgetter(name) for name in texts.split()} | made
        return {
            "numbers": {name: list(map(attrgetter(name), rows)) for name in numbers.split()},
            "texts": {
                name: [self.texts.setdefault(read(row), len(self.texts)) for row in rows]
                for name, read in readers.items()
            },
        }


def explored(report: Prediction) -> dict[str, Any]:
    columns, shortened = _Columns(), functools.cache(short_source)

    def tensors(rows: Sequence[LiveTensor]) -> Any:
        return columns.table(rows, "tile_bytes bytes", "name type purpose module", source=where)

    def of_ipu(ipu: IpuReport) -> Any:
        known, lifetimes = ipu.known_tensors()
        return {
            "tile": ipu.fullest_tile,
            "peak": ipu.peak_tile_bytes,
            "peak_step": ipu.peak_step,
            "tile_bytes": ipu.tile_bytes,
            "always_live_bytes": ipu.always_live_bytes,
            "tensors": tensors(known),
            "overheads": tensors(ipu.overheads),
            "lifetimes": columns.table(lifetimes, "tensor first last"),
            "rest": purposes.PLAN if ipu.lifetimes else purposes.UNKNOWN,
        }

    def line_of(op: OpCost) -> str:
        return shortened(str(Origin(op.file, op.line, node=op.node)))

    return {
        "limit": report.target.bytes_per_tile,
        "cycles": report.cycles,
        "fullest": report.fullest_ipu.index,
        "ipus": list(map(of_ipu, report.ipus)),
        "steps": columns.table(
            report.steps, "ipu depth live_bytes", "kind", source=lambda step: shortened(step.source)
        ),
        "ops": columns.table(
            report.ops,
            "ipu runs cycles busy_cycles peak_share tiles exchange_bytes",
            "kind section module shapes limit plan",
            line=line_of,
        ),
        "texts": list(map(printable, columns.texts)),
        "colours": charts.PURPOSE_COLOURS,
    }
