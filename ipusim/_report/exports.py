"""A report for other tools: CSV for spreadsheets, and a trace for Perfetto."""

import csv
import io
import itertools
import json
from typing import Any

from ipusim._report.parts import OpCost
from ipusim._report.prediction import Prediction
from ipusim._report.units import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(report: Prediction) -> str:
    """One row for each entry of `report.ops`."""
    columns = [*OpCost._fields[:8], "cycles", *OpCost._fields[8:], *OpCost.__annotations__]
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


class _Thread:
    """The slices of a thread must nest. One that would cross another needs a thread of its own."""

    def __init__(self, number: int, start: int, end: int) -> None:
        self.number = number
        self._start, self._ends = start, [end]  # the latest start; the ends of the open slices

    def takes(self, start: int, end: int) -> bool:
        ends = [each for each in self._ends if each > start]
        if start < self._start or (ends and end > ends[-1]):
            return False
        self._start, self._ends = start, [*ends, end]
        return True


def to_trace(report: Prediction) -> str:
    """Chrome's trace format: a process for each IPU, with its timeline, steps and memory."""
    microseconds = 1e6 / report.target.clock_hz
    events: list[dict[str, Any]] = []
    threads: dict[tuple[int, str], list[_Thread]] = {}
    numbers = itertools.count(len(report.ipus) + 1)

    def name(what: str, label: str, **ids: int) -> None:
        events.append({"ph": "M", "name": f"{what}_name", "args": {"name": label}, **ids})

    def add_slice(ipu: int, track: str, label: str, start: int, cycles: int, **args: Any) -> None:
        lanes = threads.setdefault((ipu, track), [])
        thread = next((lane for lane in lanes if lane.takes(start, start + cycles)), None)
        if thread is None:
            thread = _Thread(next(numbers), start, start + cycles)
            title = f"{track} ({len(lanes) + 1})" if lanes else track
            name("thread", title, pid=ipu + 1, tid=thread.number)
            lanes.append(thread)
        # Whole nanoseconds, so that rounding cannot push a slice out of the one around it.
        begin, end = (round(time * microseconds, 3) for time in (start, start + cycles))
        times = {"ts": begin, "dur": round(end - begin, 3)}
        ids = {"pid": ipu + 1, "tid": thread.number}
        events.append(
            {"ph": "X", "name": label, **ids, **times, "args": {"cycles": cycles, **args}}
        )

    for ipu in report.ipus:
        name("process", f"IPU {ipu.index} (modelled)", pid=ipu.index + 1)
    for span in report.timeline:
        add_slice(span.ipu, f"{span.tile_set} tiles", span.label, span.start, span.cycles)
    peaks = {ipu.peak_step for ipu in report.ipus}
    for index, step in enumerate(report.steps):
        if step.cycles:
            track = f"{step.tile_set} tiles: ops"
            add_slice(step.ipu, track, step.kind, step.start, step.cycles, source=step.source)
        if step.cycles or index in peaks:
            time = round(step.start * microseconds, 3)
            counter = {"ts": time, "pid": step.ipu + 1, "args": {"bytes": step.live_bytes}}
            events.append({"ph": "C", "name": "fullest tile", **counter})
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})
