"""Charts, as plotly figures in plain dictionaries."""

import html
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipusim._report import purposes
from ipusim._report.parts import Candidate, Span
from ipusim._report.prediction import Prediction
from ipusim._report.timeline import FURTHER_TRIPS, HOST
from ipusim._report.units import format_seconds

Figure = dict[str, Any]

KIB = 1024
# Okabe and Ito's colours, which people with any colour vision can tell apart.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_GREY, _RED = "#9aa5b1", "#c62828"
_LIMIT = {"color": _RED, "dash": "dash", "width": 1.5}
_PHASES = {"compute": _PALETTE[0], "exchange": _PALETTE[1], "sync": _GREY}
_ACTIVITIES = {
    **dict(zip(("forward", "backward", "update"), _PALETTE, strict=False)),
    HOST: _GREY,
    "link transfer": "#323f4b",
    "streaming memory": "#8d6e63",
    FURTHER_TRIPS: "#d9e2ec",
}
# From the bottom of a tile to its top. The first is for a category that a user has named.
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
_MOST_BARS = 10


def memory_layout(along: str) -> Figure:
    """For a chart whose traces the page's script makes."""
    axes = {"xaxis": _axis(along), "yaxis": _axis("KiB") | {"fixedrange": True}}
    return _figure([], height=300, showlegend=True, hovermode="x", hoverdistance=-1, **axes)[
        "layout"
    ]


def purposes_of(reports: Mapping[str, Prediction]) -> Figure:
    traces = []
    for side, report in reports.items():
        parts = report.memory_by("purpose")
        values = {"y": list(map(_text, parts)), "x": [n / KIB for n in parts.values()]}
        hover = "%{y}: %{x:,.1f} KiB"
        traces.append(
            {"type": "bar", "orientation": "h", "name": side, "hovertemplate": hover, **values}
        )
    return _figure(traces, height=380, showlegend=True, xaxis=_axis("KiB"), yaxis=_names_axis())


def liveness_of(reports: Mapping[str, Prediction]) -> Figure:
    traces: list[Figure] = []
    for side, report in reports.items():
        ipu = report.fullest_ipu.index
        live = [round(step.live_bytes / KIB, 1) for step in report.steps if step.ipu == ipu]
        values = {"x": np.linspace(0, 100, len(live)).round(3).tolist(), "y": live}
        traces.append({"type": "scatter", "mode": "lines", "name": f"{side}, IPU {ipu}", **values})
    for room in {report.target.bytes_per_tile / KIB for report in reports.values()}:
        ends = {"x": [0, 100], "y": [room, room], "line": _LIMIT}
        traces.append({"type": "scatter", "mode": "lines", "name": "tile memory", **ends})
    axes = {"xaxis": _axis("% of the steps"), "yaxis": _axis("KiB")}
    return _figure(traces, height=280, showlegend=True, **axes)


def candidates(listed: Sequence[Candidate], others: Sequence[Candidate], room: int) -> Figure:
    numbered = list(enumerate([*listed, *others], 1))
    rest = numbered[len(listed) :]
    groups = (
        ("does not fit", _RED, [(n, each) for n, each in rest if not each.fits]),
        ("fits, but a plan is better", _GREY, [(n, each) for n, each in rest if each.fits]),
        ("plans", _PALETTE[0], numbered[: len(listed)]),
    )
    traces: list[Figure] = [
        {
            "type": "scatter",
            "mode": "markers+text" if name == "plans" else "markers",
            "name": name,
            "x": [each.tile_bytes / KIB for _, each in members],
            "y": [each.seconds * 1e3 for _, each in members],
            "text": [str(number) for number, _ in members],
            "textposition": "top center",
            "customdata": [each.ipus for _, each in members],
            "marker": {"color": colour, "size": 10},
            "hovertemplate": "%{text}: %{y:.4g} ms, %{x:,.1f} KiB, IPUs: %{customdata}",
        }
        for name, colour, members in groups
        if members
    ]
    times = [each.seconds * 1e3 for _, each in numbered]
    ends = {"x": [room / KIB] * 2, "y": [min(times) / 1.3, max(times) * 1.3], "line": _LIMIT}
    traces.append({"type": "scatter", "mode": "lines", "name": "tile memory", **ends})
    scale = {"type": "log", "dtick": "D2", "tickformat": "~g", "minorloglabels": "complete"}
    axes = {"xaxis": _axis("fullest tile, KiB") | scale, "yaxis": _axis("modelled ms") | scale}
    return _figure(traces, height=340, showlegend=True, **axes)


def ops(report: Prediction) -> Figure:
    kinds = list(report.cycles_by("op"))
    shown = {kind: kind for kind in kinds[:_MOST_BARS]}
    rest = f"{len(kinds) - _MOST_BARS} others"
    names = [*shown, rest] if len(kinds) > _MOST_BARS else kinds
    traces = []
    for phase, colour in _PHASES.items():
        totals: Counter[str] = Counter()
        for op in report.ops:
            totals[shown.get(op.kind, rest)] += getattr(op, f"{phase}_cycles")
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": phase,
                "y": [_text(name) for name in names],
                "x": [totals[name] for name in names],
                "marker": {"color": colour},
                "hovertemplate": "%{y}: %{x:,} cycles",
            }
        )
    axes = {"xaxis": _axis("cycles"), "yaxis": _names_axis()}
    return _figure(traces, height=300, barmode="stack", showlegend=True, **axes)


def timeline(report: Prediction) -> Figure:
    def track(span: Span) -> str:
        return _text(f"IPU {span.ipu}" + (" IO" if span.tile_set == "io" else ""))

    by_activity = defaultdict(list)
    for span in report.timeline:
        by_activity[span.label.partition(",")[0]].append(span)
    times, positions = _time_scale(report.timeline)
    tracks = list(dict.fromkeys(map(track, report.timeline)))
    pitch = 32 if len(tracks) < 8 else 18
    traces = []
    for activity, spans in sorted(by_activity.items(), key=lambda item: item[1][0].start):
        ends = [(float(span.start), float(span.start + span.cycles)) for span in spans]
        pairs = np.interp(ends, times, positions).round(5).tolist()
        # One thick line with breaks, which a browser draws far sooner than thousands of bars.
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": _text(activity),
                "x": [x for pair in pairs for x in (*pair, None)],
                "y": [y for span in spans for y in (track(span), track(span), None)],
                "hoverinfo": "name+y",
                "line": {"color": _ACTIVITIES.get(activity, _GREY), "width": 0.7 * pitch},
            }
        )
    ticks = np.linspace(0, 1, 5)
    moments = np.interp(ticks, positions, times) / report.target.clock_hz
    labels = {"tickvals": ticks.tolist(), "ticktext": [format_seconds(time) for time in moments]}
    title = "modelled time, with further trips cut short" if len(times) > 2 else "modelled time"
    rows = {"categoryorder": "array", "categoryarray": tracks, "range": [len(tracks) - 0.5, -0.5]}
    return _figure(
        traces,
        height=130 + pitch * len(tracks),
        showlegend=True,
        xaxis=_axis(title) | labels,
        yaxis=_names_axis() | rows | {"autorange": False, "showgrid": False, "dtick": 1},
    )


def _time_scale(spans: Sequence[Span]) -> tuple[list[float], list[float]]:
    """Cycles against positions from 0 to 1. A loop that would fill the chart is squeezed."""
    end = float(max([1, *(span.start + span.cycles for span in spans)]))
    for span in spans:
        if span.label == FURTHER_TRIPS and end / 2 < span.cycles < end:
            before = 0.9 * span.start / (end - span.cycles)
            times = [0, span.start, span.start + span.cycles, end]
            return [float(time) for time in times], [0, before, before + 0.1, 1]
    return [0, end], [0, 1]


def _figure(traces: list[Figure], **layout: Any) -> Figure:
    common = {
        "margin": {"l": 4, "r": 4, "t": 8, "b": 4},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#323f4b"},
        "colorway": _PALETTE,
        "showlegend": False,
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
    }
    return {"data": traces, "layout": common | layout}


def _axis(title: str) -> Figure:
    return {"title": {"text": title}, "automargin": True, "rangemode": "tozero", "zeroline": False}


def _names_axis() -> Figure:
    return {"type": "category", "autorange": "reversed", "automargin": True, "ticksuffix": " "}


def _text(name: str) -> str:
    """plotly reads some HTML in its labels, and a user's names must stay text."""
    return html.escape(name, quote=False)
