"""A report for other tools: CSV for spreadsheets, and a trace for Perfetto."""

import csv
import io
import json
from typing import Any

from ipusim._report.parts import OpCost
from ipusim._report.prediction import Prediction
from ipusim._report.units import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(report: Prediction) -> str:
    """One row for each entry of `report.ops`."""
    columns = [*OpCost._fields[:8], "cycles", *OpCost._fields[8:]]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(columns)
    writer.writerows([_cell(getattr(op, column)) for column in columns] for op in report.ops)
    return file.getvalue()


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def to_trace(report: Prediction) -> str:
    """Chrome's trace format: a process for each IPU, with its timeline, steps and memory."""
    microseconds = 1e6 / report.target.clock_hz
    events: list[dict[str, Any]] = []
    threads: dict[tuple[int, str], int] = {}

    def name(what: str, label: str, **ids: int) -> None:
        events.append({"ph": "M", "name": f"{what}_name", "args": {"name": label}, **ids})

    def add_slice(ipu: int, track: str, label: str, start: int, cycles: int, **args: Any) -> None:
        if (ipu, track) not in threads:
            threads[ipu, track] = len(report.ipus) + len(threads) + 1
            name("thread", track, pid=ipu + 1, tid=threads[ipu, track])
        # Whole nanoseconds, so that rounding cannot push a slice out of the one around it.
        begin, end = (round(time * microseconds, 3) for time in (start, start + cycles))
        times = {"ts": begin, "dur": round(end - begin, 3)}
        ids = {"pid": ipu + 1, "tid": threads[ipu, track]}
        events.append(
            {"ph": "X", "name": label, **ids, **times, "args": {"cycles": cycles, **args}}
        )

    for ipu in report.ipus:
        name("process", f"IPU {ipu.index} (modelled)", pid=ipu.index + 1)
    for span in report.timeline:
        add_slice(span.ipu, f"{span.tile_set} tiles", span.label, span.start, span.cycles)
    for step in (step for step in report.steps if step.cycles):
        track = f"{step.tile_set} tiles: ops"
        add_slice(step.ipu, track, step.kind, step.start, step.cycles, source=step.source)
        counter = {"ts": events[-1]["ts"], "pid": step.ipu + 1, "args": {"bytes": step.live_bytes}}
        events.append({"ph": "C", "name": "fullest tile", **counter})
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})
