"""The profile: one page that needs no network. Every value is escaped on its way in."""

import html
import importlib.resources
import importlib.util
import json
import string
from collections.abc import Iterable, Sequence

from ipusim._report import charts, text
from ipusim._report.prediction import Prediction
from ipusim._report.units import (
    format_bytes,
    format_number,
    format_seconds,
    format_share,
    printable,
)
from ipusim.ir.errors import Error

_MOST_ROWS = 12


def render(report: Prediction) -> str:
    if not importlib.util.find_spec("plotly"):
        raise Error("The profile needs plotly. Install it with: pip install plotly")
    from plotly.offline import get_plotlyjs  # plotly is optional

    ipu = report.fullest_ipu
    changed = ", ".join(f"{name}={value}" for name, value in report.options.items())
    plain = {
        "title": text.title(report),
        "options": changed or "default options",
        "state": report.verdict,
        "verdict": f"It {text.verdict(report)}.",
        "bottleneck": text.bottleneck(report),
        "fullest": f"Tile {ipu.fullest_tile} of IPU {ipu.index}",
        "peak": text.peak_step(report),
    }
    parts = {
        "figures": _figures(report),
        "fixes": "" if report.fits else _fixes(report),
        "live": _live_tensors(report),
        "lines": _lines(report),
        "ipus": _ipus(report) if len(report.ipus) > 1 else "",
        "notes": "".join(f"<li>{_escaped(n)}.</li>" for n in _notes(report)),
        "charts": json.dumps(charts.all_charts(report)).replace("<", "\\u003c"),
        "plotly": get_plotlyjs(),
    }
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return string.Template(template).substitute(parts, **{k: _escaped(v) for k, v in plain.items()})


def render_frame(report: Prediction) -> str | None:
    """The page for a notebook, which falls back to the summary when plotly is missing."""
    if not importlib.util.find_spec("plotly"):
        return None
    frame = 'title="ipusim profile" sandbox="allow-scripts" width="100%" height="760"'
    return f'<iframe {frame} srcdoc="{html.escape(render(report))}"></iframe>'


def _escaped(value: object) -> str:
    return html.escape(printable(str(value)))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        kinds = ("number" if side == ">" else "text" for side in align)
        pairs = zip(kinds, map(_escaped, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} class="{k}">{cell}</{tag}>' for k, cell in pairs) + "</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table>{row(header, "th")}{body}</table></div>'


def _figures(report: Prediction) -> str:
    room, peak = report.target.bytes_per_tile, report.peak_tile_bytes
    filled = f"{format_share(peak, room)} of {format_bytes(room)}"
    waiting = f"{format_share(report.host_seconds, report.seconds)} of it host transfers"
    arithmetic = f"{format_number(report.flops_per_second / 1e12)} TFLOP/s"
    figures = [
        ("Fullest tile", format_bytes(peak), f"{filled}; {text.margin(report)}"),
        ("Modelled time", format_seconds(report.seconds), f"{waiting}; {text.time_range(report)}"),
        ("Device cycles", f"{report.cycles:,}", text.phases(report)),
        ("Arithmetic", arithmetic, "of one replica, without host transfers"),
    ]
    if report.samples_per_second:
        rate = f"{format_number(report.samples_per_second)} samples/s"
        figures[-1] = ("Throughput", rate, f"{arithmetic} a replica")
    card = "<div><dt>{}</dt><dd>{}<small>{}</small></dd></div>"
    return "".join(card.format(*map(_escaped, figure)) for figure in figures)


def _fixes(report: Prediction) -> str:
    rows = text.fix_rows(report)
    content = _table(("Options", "Verdict", "Fullest tile", "Modelled time"), rows, "<<>>")
    if not rows:
        content = f"<p>{_escaped(text.no_fixes(report))}</p>"
    return f'<section id="fixes"><h2>Fixes, and their predicted effect</h2>{content}</section>'


def _live_tensors(report: Prediction) -> str:
    rows = [
        (
            f"{tensor.name} {tensor.type}".strip(),
            text.category_name(tensor.category),
            text.short_source(tensor.source),
            format_bytes(tensor.tile_bytes),
            format_bytes(tensor.bytes),
        )
        for tensor in report.fullest_ipu.live_tensors[:_MOST_ROWS]
    ]
    return _table(("Tensor", "Kind", "Source", "On this tile", "In all"), rows, "<<<>>")


def _lines(report: Prediction) -> str:
    lines = list(report.cycles_by("line").items())[:_MOST_ROWS]
    rows = [
        (text.short_source(line), f"{n:,}", format_share(n, report.cycles)) for line, n in lines
    ]
    return _table(("Source", "Cycles", "Share"), rows, "<>>")


def _ipus(report: Prediction) -> str:
    rows = [
        (
            ipu.index,
            ", ".join(str(stage.stage) for stage in report.stages if stage.ipu == ipu.index),
            format_bytes(ipu.peak_tile_bytes),
            format_bytes(ipu.stash_bytes),
            format_share(ipu.busy_cycles, report.cycles),
        )
        for ipu in report.ipus
    ]
    table = _table(("IPU", "Stages", "Fullest tile", "Stashes", "Busy"), rows, "<<>>>")
    return f'<section id="ipus"><h2>IPUs</h2>{table}</section>'


def _notes(report: Prediction) -> list[str]:
    notes = [f"Traffic: {'; '.join(text.traffic(report))}", text.roughness(report), *report.notes]
    notes += [f"Mesh axis {line}" for line in text.mesh(report)]
    notes += [f"Not known: {part}" for part in report.unmodelled]
    notes += [f"Costed as library ops: {text.library_ops(report)}"] if report.library_ops else []
    if len(report.ipus) > 1:
        overlap = "Cycles by op, module and line leave out work that overlaps a slower IPU's"
        notes[:0] = [f"Pipeline: {text.pipeline(report)}", overlap]
    return [note.rstrip(".") for note in notes]
