"""Two reports side by side."""

from collections.abc import Callable

from ipusim._report import text
from ipusim._report.report import Report
from ipusim._report.units import (
    format_bytes,
    format_number,
    format_seconds,
    format_table,
    printable,
)

_FIGURES: dict[str, Callable[[float], str]] = {
    "peak_tile_bytes": format_bytes,
    "always_live_bytes": format_bytes,
    "total_bytes": format_bytes,
    "cycles": "{:,}".format,
    "compute_cycles": "{:,}".format,
    "exchange_cycles": "{:,}".format,
    "sync_cycles": "{:,}".format,
    "seconds": format_seconds,
    "host_seconds": format_seconds,
    "samples_per_second": format_number,
    "link_bytes": format_bytes,
    "streaming_bytes": format_bytes,
}
_MOST_CHANGES = 5


def compare(before: Report, after: Report) -> str:
    rows: list[tuple[str, ...]] = [("", "before", "after", "change")]
    rows.append(("fits", *("yes" if report.fits else "no" for report in (before, after)), ""))
    rows.append(("verdict", before.verdict, after.verdict, ""))
    for name, shown in _FIGURES.items():
        old, new = getattr(before, name) or 0, getattr(after, name) or 0
        if old or new:
            rows.append((name, shown(old), shown(new), _change(old, new)))
    rows += _largest_changes("Cycles by op", before.cycles_by("op"), after.cycles_by("op"))
    rows += _largest_changes("Cycles by line", before.cycles_by("line"), after.cycles_by("line"))
    held = [{u.category: u.on_fullest_tile for u in r.fullest_ipu.memory} for r in (before, after)]
    rows += _largest_changes("Bytes on the fullest tile", *held)

    lines = [f"before: {text.title(before)}", f"after:  {text.title(after)}"]
    for name in dict.fromkeys([*before.options, *after.options]):
        old, new = (report.options.get(name, "default") for report in (before, after))
        if old != new:
            lines.append(f"option {name}: {old} -> {new}")
    return "\n".join(map(printable, [*lines, "", *format_table(rows, "<>>>")]))


def _change(old: float, new: float) -> str:
    if old == new:
        return "same"
    return f"{new / old - 1:+.1%}" if old else "new"


def _largest_changes(
    heading: str, before: dict[str, int], after: dict[str, int]
) -> list[tuple[str, str, str, str]]:
    pairs = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
    changed = sorted(pairs.items(), key=lambda item: -abs(item[1][1] - item[1][0]))
    rows = [
        (f"  {text.short_source(name)}", f"{old:,}", f"{new:,}", _change(old, new))
        for name, (old, new) in changed[:_MOST_CHANGES]
        if old != new
    ]
    return [("", "", "", ""), (heading, "", "", ""), *rows] if rows else []
