"""The profile of one report."""

from typing import Any

from ipusim._report import text
from ipusim._report.pages import charts, document
from ipusim._report.pages.document import Markup, filled, joined, meter, section, table
from ipusim._report.pages.explored import explored
from ipusim._report.parts import IpuReport
from ipusim._report.prediction import Prediction
from ipusim._report.units import format_bytes, format_number, format_seconds, format_share

SCRIPTS = ("widgets.js", "profile.js")
_MOST_LINES = 12


def render(report: Prediction) -> str:
    title = f"{text.title(report)}: ipusim profile"
    return document.page(title, body(report), data(report), SCRIPTS)


def data(report: Prediction) -> dict[str, Any]:
    return {"charts": {"timeline": charts.timeline(report)}, **explored(report)}


def body(report: Prediction) -> Markup:
    changed = ", ".join(f"{name}={value}" for name, value in report.options.items())
    return filled(
        document.asset("profile.html"),
        title=text.title(report),
        options=changed or "default options",
        state=report.verdict,
        verdict=f"It {text.verdict(report)}.",
        bottleneck=text.bottleneck(report),
        figures=_figures(report),
        fixes="" if report.fits else _fixes(report),
        ipus=_ipus(report) if len(report.ipus) > 1 or report.collectives else "",
        ops=charts.cycles_by_op(report),
        lines=_lines(report),
        notes=joined(filled("<li>$note.</li>", note=note) for note in _notes(report)),
    )


def _figures(report: Prediction) -> Markup:
    room, peak = report.target.bytes_per_tile, report.peak_tile_bytes
    full = f"{format_share(peak, room)} of {format_bytes(room)}"
    waiting = f"{format_share(report.host_seconds, report.seconds)} of it host transfers"
    arithmetic = f"{format_number(report.flops_per_second / 1e12)} TFLOP/s"
    figures = [
        ("Fullest tile", format_bytes(peak), f"{full}; {text.margin(report)}"),
        ("Modelled time", format_seconds(report.seconds), f"{waiting}; {text.time_range(report)}"),
        ("Device cycles", f"{report.cycles:,}", text.phases(report)),
        ("Arithmetic", arithmetic, "of one replica, without host transfers"),
    ]
    if report.samples_per_second:
        rate = f"{format_number(report.samples_per_second)} samples/s"
        figures[-1] = ("Throughput", rate, f"{arithmetic} a replica")
    if report._ipus_in_all > 1:
        figures.append(("IPUs busy", format_share(report.utilisation, 1), text.utilisation(report)))
    card = "<div><dt>$name</dt><dd>$value<small>$detail</small></dd></div>"
    return joined(filled(card, name=a, value=b, detail=c) for a, b, c in figures)


def _fixes(report: Prediction) -> Markup:
    rows = text.fix_rows(report)
    content = table(("Options", "Verdict", "Fullest tile", "Modelled time"), rows, "<<>>")
    if not rows:
        content = filled("<p>$why</p>", why=text.no_fixes(report))
    return section("fixes", "Fixes, and their predicted effect", content)


def _lines(report: Prediction) -> Markup:
    lines = list(report.cycles_by("line").items())[:_MOST_LINES]
    rows = [
        (text.short_source(line), f"{n:,}", format_share(n, report.cycles)) for line, n in lines
    ]
    return section(
        "lines", "Cycles by source line", table(("Source", "Cycles", "Share"), rows, "<>>")
    )


def _ipus(report: Prediction) -> Markup:
    room = report.target.bytes_per_tile

    def row(ipu: IpuReport, busy: float) -> tuple[object, ...]:
        peak, mean = ipu.peak_tile_bytes, sum(ipu.tile_bytes) / len(ipu.tile_bytes)
        return (
            ipu.index,
            ", ".join(str(stage.stage) for stage in report.stages if stage.ipu == ipu.index),
            meter(busy, format_share(busy, 1)),
            meter(peak / room, format_bytes(peak), peak > room),
            meter(mean / room, format_bytes(mean), mean > room),
            format_bytes(ipu.stash_bytes),
        )

    header = ("IPU", "Stages", "Busy", "Fullest tile", "Mean tile", "Stashes")
    content = [table(header, map(row, report.ipus, report.ipu_utilisation), "<<<<<>")]
    lines = [f"Pipeline: {text.pipeline(report)}"] if len(report.ipus) > 1 else []
    lines += [line[0].upper() + line[1:] for line in text.collectives(report)]
    listed = joined(filled("<li>$line.</li>", line=line) for line in lines)
    return section("ipus", "The IPUs of one replica", *content, filled("<ul>$all</ul>", all=listed))


def _notes(report: Prediction) -> list[str]:
    notes = [f"Traffic: {'; '.join(text.traffic(report))}", text.roughness(report), *report.notes]
    notes += [f"Mesh axis {line}" for line in text.mesh(report)]
    notes += [f"Not known: {part}" for part in report.unmodelled]
    notes += [f"Costed as library ops: {text.library_ops(report)}"] if report.library_ops else []
    if len(report.ipus) > 1:
        notes.append(
            "Awaited cycles, and those by op, module and line, leave out work that overlaps a "
            "slower IPU's"
        )
    return [note.rstrip(".") for note in notes]
