"""The profile's charts, as plotly figures in plain dictionaries."""

import html
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim._report.parts import Span
from ipusim._report.prediction import Prediction
from ipusim._report.text import category_name, short_source
from ipusim._report.timeline import FURTHER_TRIPS, HOST
from ipusim._report.units import format_seconds

Figure = dict[str, Any]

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
_MOST_BARS = 12
_MODULE_LEVELS = 6


def all_charts(report: Prediction) -> dict[str, Figure]:
    charts = (tile_map, categories, liveness, ops, modules, timeline)
    return {chart.__name__: chart(report) for chart in charts}


def tile_map(report: Prediction) -> Figure:
    """Each IPU as a block of tiles, coloured by each tile's peak."""
    tiles, count = report.target.tiles, len(report.ipus)
    width = min(tiles, 1 << math.ceil(math.log2(2 * tiles) / 2))
    height, across = math.ceil(tiles / width), math.ceil(math.sqrt(count))
    gap = max(1, width // 16) if count > 1 else 0
    rows, columns = math.ceil(count / across) * (height + gap), across * (width + gap) - gap
    sizes: list[list[float | None]] = [[None] * columns for _ in range(rows)]
    names = [[""] * columns for _ in range(rows)]
    labels = []
    for ipu in report.ipus:
        top = ipu.index // across * (height + gap) + gap
        left = ipu.index % across * (width + gap)
        for tile, amount in enumerate(ipu.tile_bytes):
            row, column = top + tile // width, left + tile % width
            sizes[row][column] = round(amount / KIB, 1)
            names[row][column] = f"IPU {ipu.index}, tile {tile}"
        corner = {"x": left - 0.5, "y": top - 0.5, "xanchor": "left", "yanchor": "bottom"}
        labels.append({"text": f"IPU {ipu.index}", "showarrow": False, **corner})

    scale: list[tuple[float, str]] = [(0, "#eef5fb"), (1, "#08457e")]
    if not report.fits:
        full = report.target.bytes_per_tile / report.peak_tile_bytes
        scale = [(0, "#eef5fb"), (full, "#08457e"), (full, "#f6a9a0"), (1, _RED)]
    heatmap = {
        "type": "heatmap",
        "z": sizes,
        "text": names,
        "zmin": 0,
        "zmax": max(1, report.peak_tile_bytes) / KIB,
        "colorscale": scale,
        **dict.fromkeys(("xgap", "ygap"), int(count == 1)),
        "hoverongaps": False,
        "colorbar": {"title": {"text": "KiB"}, "thickness": 10, "outlinewidth": 0},
        "hovertemplate": "%{text}: %{z:,} KiB<extra></extra>",
    }
    return _figure(
        [heatmap],
        height=_map_height(report),
        xaxis={"visible": False},
        yaxis={"visible": False, "autorange": "reversed"},
        annotations=labels if count > 1 else [],
    )


def categories(report: Prediction) -> Figure:
    uses = report.fullest_ipu.memory
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [_text(category_name(use.category)) for use in uses],
        "x": [use.on_fullest_tile / KIB for use in uses],
        "marker": {"color": [_PALETTE[1 if use.category == "temporary" else 0] for use in uses]},
        "hovertemplate": "%{y}: %{x:,.1f} KiB<extra></extra>",
    }
    return _figure([bars], height=_map_height(report), xaxis=_axis("KiB"), yaxis=_names_axis())


def liveness(report: Prediction) -> Figure:
    traces: list[Figure] = []
    for ipu in report.ipus:
        steps = [(index, s) for index, s in enumerate(report.steps) if s.ipu == ipu.index]
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": f"IPU {ipu.index}, tile {ipu.fullest_tile}",
                "x": [index for index, _ in steps],
                "y": [round(step.live_bytes / KIB, 2) for _, step in steps],
                "text": [_text(f"{step.kind} {short_source(step.source)}") for _, step in steps],
                "line": {"shape": "hv", "width": 1.3},
                "fill": "tozeroy" if len(report.ipus) == 1 else "none",
                "hovertemplate": "step %{x}: %{y:,.1f} KiB<br>%{text}<extra></extra>",
            }
        )
    ipu, limit = report.fullest_ipu, report.target.bytes_per_tile
    levels = [("always live", ipu.always_live_bytes[ipu.fullest_tile], "#323f4b")]
    if 3 * report.peak_tile_bytes > limit:  # further off, the line would flatten the curve
        levels.append(("tile memory", limit, _RED))
    for name, level, colour in levels:
        ends = {"x": [0, max(1, len(report.steps) - 1)], "y": [level / KIB] * 2}
        line = {"color": colour, "dash": "dash", "width": 1.2}
        traces.append({"type": "scatter", "mode": "lines", "name": name, "line": line, **ends})
    peak = {"x": [ipu.peak_step], "y": [ipu.peak_tile_bytes / KIB], "name": "peak"}
    traces.append({"type": "scatter", "mode": "markers", "marker": {"color": _RED}, **peak})
    return _figure(traces, height=270, xaxis=_axis("step"), yaxis=_axis("KiB"), showlegend=True)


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
    return _figure(traces, height=340, barmode="stack", showlegend=True, **axes)


def modules(report: Prediction) -> Figure:
    """Cycles by the user's modules, each inside its parent."""
    totals: Counter[tuple[str, ...]] = Counter({(): 0})
    for op in report.ops:
        if not op.cycles:
            continue
        scopes = op.module or op.node or f"({op.section})"
        path = tuple(filter(None, scopes.split("/")))[:_MODULE_LEVELS]
        for depth in range(len(path) + 1):
            totals[path[:depth]] += op.cycles
    numbers = {path: f"m{number}" for number, path in enumerate(totals)}
    tree = {
        "type": "treemap",
        "ids": list(numbers.values()),
        "parents": [numbers[path[:-1]] if path else "" for path in totals],
        "labels": [_text(path[-1] if path else report.name) for path in totals],
        "values": list(totals.values()),
        "branchvalues": "total",
        "maxdepth": 4,
        "hovertemplate": "%{label}: %{value:,} cycles, %{percentRoot:.1%}<extra></extra>",
    }
    return _figure([tree], height=340, margin={"l": 0, "r": 0, "t": 20, "b": 0})


def timeline(report: Prediction) -> Figure:
    def track(span: Span) -> str:
        return _text(f"IPU {span.ipu}" + (" IO" if span.tile_set == "io" else ""))

    by_activity = defaultdict(list)
    for span in report.timeline:
        by_activity[span.label.partition(",")[0]].append(span)
    times, positions = _time_scale(report.timeline)
    traces = []
    for activity, spans in sorted(by_activity.items(), key=lambda item: item[1][0].start):
        starts = np.interp([float(span.start) for span in spans], times, positions)
        ends = np.interp([float(span.start + span.cycles) for span in spans], times, positions)
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": _text(activity),
                "y": [track(span) for span in spans],
                "base": starts.round(6).tolist(),
                "x": (ends - starts).round(6).tolist(),
                "hovertext": [_text(f"{span.label}: {span.cycles:,} cycles") for span in spans],
                "hoverinfo": "text",
                "marker": {"color": _ACTIVITIES.get(activity, _GREY), "line": {"width": 0}},
            }
        )
    ticks = np.linspace(0, 1, 9)
    moments = np.interp(ticks, positions, times) / report.target.clock_hz
    labels = {"tickvals": ticks.tolist(), "ticktext": [format_seconds(time) for time in moments]}
    title = "modelled time, with further trips cut short" if len(times) > 2 else "modelled time"
    tracks = list(dict.fromkeys(map(track, report.timeline)))
    return _figure(
        traces,
        height=110 + (36 if len(tracks) < 8 else 20) * len(tracks),
        barmode="overlay",
        showlegend=True,
        xaxis=_axis(title) | labels,
        yaxis=_names_axis() | {"categoryorder": "array", "categoryarray": tracks},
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


def _map_height(report: Prediction) -> int:
    return 240 if len(report.ipus) == 1 else 300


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
