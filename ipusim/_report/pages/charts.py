"""Charts, in the form that `charts.js` draws, and bars, as HTML."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipusim._report import purposes
from ipusim._report.pages.document import Markup, filled, joined
from ipusim._report.parts import Candidate, Span
from ipusim._report.prediction import Prediction
from ipusim._report.timeline import FURTHER_TRIPS, HOST
from ipusim._report.units import format_bytes, format_seconds, format_share

Chart = dict[str, Any]

KIB = 1024
# Okabe and Ito's colours, which people with any colour vision can tell apart.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_GREY, _RED = "#9aa5b1", "#c62828"
_PHASES = {"compute": _PALETTE[0], "exchange": _PALETTE[1], "sync": _GREY}
_ACTIVITIES = {
    **dict(zip(("forward", "backward", "update"), _PALETTE, strict=False)),
    HOST: _GREY,
    "link transfer": "#323f4b",
    "streaming memory": "#8d6e63",
    FURTHER_TRIPS: "#d9e2ec",
}
# From the bottom of a tile to its top. The first is for any other category of variables.
PURPOSE_COLOURS = {
    "": "#7b8794",
    purposes.CODE: "#52606d",
    purposes.GAP: "#cbd2d9",
    "weights": _PALETTE[0],
    "optimizer state": _PALETTE[4],
    purposes.ACCUMULATOR: "#5e4fa2",
    purposes.STASH: _PALETTE[5],
    purposes.KEPT: _PALETTE[1],
    purposes.UNKNOWN: _PALETTE[1],
    purposes.INPUT: "#a6d854",
    purposes.STREAMED: "#8d6e63",
    purposes.ACTIVATION: _PALETTE[6],
    purposes.RECOMPUTED: "#b8a000",
    purposes.GRADIENT: _PALETTE[2],
    purposes.UPDATE: "#8dd3c7",
    purposes.PLAN: _PALETTE[3],
}
_MOST_BARS = 12


def cycles_by_op(report: Prediction) -> Markup:
    """A bar for each kind of op, divided into compute, exchange and sync."""
    kinds = list(report.cycles_by("op"))
    rest = f"{len(kinds) - _MOST_BARS} others"
    totals: dict[str, Counter[str]] = {kind: Counter() for kind in kinds[:_MOST_BARS]}
    for op in (op for op in report.ops if op.cycles):
        own = totals.setdefault(op.kind if op.kind in totals else rest, Counter())
        own.update({phase: getattr(op, f"{phase}_cycles") for phase in _PHASES})
    longest = max((own.total() for own in totals.values()), default=1)

    def bar(kind: str) -> Markup:
        part = '<i title="$n cycles of $phase" style="width:$width;background:$colour"></i>'
        parts = (
            filled(part, n=n, phase=phase, width=f"{n / longest:.2%}", colour=_PHASES[phase])
            for phase, n in totals[kind].items()
        )
        share = format_share(totals[kind].total(), report.cycles)
        row = '<span>$kind</span><span class="bar">$parts</span><span class="number">$share</span>'
        return filled(row, kind=kind, parts=joined(parts), share=share)

    key = '<span><span class="swatch" style="background:$colour"></span>$phase</span>'
    legend = joined(filled(key, phase=phase, colour=colour) for phase, colour in _PHASES.items())
    whole = '<div class="legend">$legend</div><div class="bars">$bars</div>'
    return filled(whole, legend=legend, bars=joined(map(bar, totals)))


def liveness_of(reports: Mapping[str, Prediction]) -> Chart:
    series = []
    for (side, report), colour in zip(reports.items(), _PALETTE, strict=False):
        ipu = report.fullest_ipu.index
        live = [round(step.live_bytes / KIB, 1) for step in report.steps if step.ipu == ipu]
        along = np.linspace(0, 100, len(live)).round(3).tolist()
        series.append(_series("line", f"{side}, IPU {ipu}", colour, along, live))
    for room in {report.target.bytes_per_tile / KIB for report in reports.values()}:
        series.append(_series("limit", "tile memory", _RED, [0, 100], [room, room]))
    most = max(y for each in series for y in each["y"])
    axes = {"x": _axis("% of the steps", 0, 100), "y": _axis("KiB", 0, 1.05 * most)}
    return {"series": series, "height": 280, **axes}


def candidates(listed: Sequence[Candidate], others: Sequence[Candidate], room: int) -> Chart:
    numbered = list(enumerate([*listed, *others], 1))
    rest = numbered[len(listed) :]

    def dots(name: str, colour: str, members: list[tuple[int, Candidate]]) -> Chart:
        sizes = [max(1, each.tile_bytes) / KIB for _, each in members]
        times = [max(1e-9, each.seconds) * 1e3 for _, each in members]
        hints = [
            f"{n}: {format_seconds(each.seconds)}, {format_bytes(each.tile_bytes)}, {each.options}"
            for n, each in members
        ]
        return _series("dots", name, colour, sizes, times) | {"hints": hints}

    series = [
        dots("does not fit", _RED, [(n, each) for n, each in rest if not each.fits]),
        dots("fits, but a plan is better", _GREY, [(n, each) for n, each in rest if each.fits]),
        dots("plans", _PALETTE[0], numbered[: len(listed)])
        | {"labels": [*range(1, len(listed) + 1)]},
    ]
    sizes, times = ([value for each in series for value in each[axis]] for axis in "xy")
    sizes.append(room / KIB)
    x = _axis("fullest tile, KiB", min(sizes) / 1.15, max(sizes) * 1.15) | {"log": True}
    span = [min(times) / 1.15, max(times) * 1.3]
    y = _axis("modelled ms", *span) | {"log": True}
    series.append(_series("limit", "tile memory", _RED, [room / KIB] * 2, span))
    return {"series": [each for each in series if each["x"]], "height": 320, "x": x, "y": y}


def timeline(report: Prediction) -> Chart:
    tracks = {track: n for n, track in enumerate(dict.fromkeys(s[:2] for s in report.timeline))}
    pitch = 30 if len(tracks) < 8 else 16
    by_activity = defaultdict(list)
    for span in report.timeline:
        by_activity[span.label.partition(",")[0]].append(span)
    times, positions = _time_scale(report.timeline)
    series = []
    for activity, spans in sorted(by_activity.items(), key=lambda item: item[1][0].start):
        ends = [float(end) for span in spans for end in (span.start, span.start + span.cycles)]
        along = np.interp(ends, times, positions).round(5).tolist()
        rows = [tracks[span[:2]] for span in spans for _ in range(2)]
        colour = _ACTIVITIES.get(activity, _GREY)
        series.append(_series("spans", activity, colour, along, rows) | {"thickness": 0.7 * pitch})

    marks = np.linspace(0, 1, 9)
    moments = np.interp(marks, positions, times) / report.target.clock_hz
    title = "modelled time, with further trips cut short" if len(times) > 2 else "modelled time"
    names = [(n, f"IPU {ipu}" + " IO" * (tiles == "io")) for (ipu, tiles), n in tracks.items()]
    return {
        "series": series,
        "height": 46 + pitch * max(1, len(tracks)),
        "x": _axis(title, 0, 1)
        | {"ticks": [*zip(marks, map(format_seconds, moments), strict=True)]},
        "y": _axis("", max(1, len(tracks)) - 0.5, -0.5) | {"ticks": names},
    }


def _time_scale(spans: Sequence[Span]) -> tuple[list[float], list[float]]:
    """Cycles against positions from 0 to 1. A loop that would fill the chart is squeezed."""
    end = float(max([1, *(span.start + span.cycles for span in spans)]))
    for span in spans:
        if span.label == FURTHER_TRIPS and end / 2 < span.cycles < end:
            before = 0.9 * span.start / (end - span.cycles)
            times = [0, span.start, span.start + span.cycles, end]
            return [float(time) for time in times], [0, before, before + 0.1, 1]
    return [0, end], [0, 1]


def _series(kind: str, name: str, colour: str, x: Sequence[float], y: Sequence[float]) -> Chart:
    return {"kind": kind, "name": name, "colour": colour, "x": x, "y": y}


def _axis(title: str, start: float, end: float) -> Chart:
    return {"title": title, "range": [start, end]}
