"""How two reports differ."""

from collections.abc import Callable

from ipusim._report import text
from ipusim._report.prediction import Prediction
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
    "utilisation": "{:.0%}".format,
    "link_bytes": format_bytes,
    "streaming_bytes": format_bytes,
}
_MOST_CHANGES = 5


Parts = Callable[[Prediction], dict[str, int]]
_PARTS: dict[str, Parts] = {
    "Cycles by op": lambda report: report.cycles_by("op"),
    "Cycles by line": lambda report: report.cycles_by("line"),
    "Bytes on the fullest tile": lambda report: report.memory_by("purpose"),
}


def compare(before: Prediction, after: Prediction) -> str:
    rows = [("", "before", "after", "change"), *figures(before, after)]
    for heading, parts in _PARTS.items():
        if changes := largest_changes(parts(before), parts(after), _MOST_CHANGES, "{:,}".format):
            rows += [("", "", "", ""), (heading, "", "", "")]
            rows += [(f"  {name}", *rest) for name, *rest in changes]
    lines = [f"before: {text.title(before)}", f"after:  {text.title(after)}"]
    lines += [f"option {name}: {a} -> {b}" for name, a, b in changed_options(before, after)]
    return "\n".join(map(printable, [*lines, "", *format_table(rows, "<>>>")]))


def figures(before: Prediction, after: Prediction) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        ("fits", *("yes" if report.fits else "no" for report in (before, after)), ""),
        ("verdict", before.verdict, after.verdict, ""),
    ]
    for name, shown in _FIGURES.items():
        old, new = getattr(before, name) or 0, getattr(after, name) or 0
        if old or new:
            rows.append((name, shown(old), shown(new), _change(old, new)))
    return rows


def changed_options(before: Prediction, after: Prediction) -> list[tuple[str, ...]]:
    rows = [
        (name, *(report.options.get(name, "default") for report in (before, after)))
        for name in dict.fromkeys([*before.options, *after.options])
    ]
    return [row for row in rows if row[1] != row[2]]


def _change(old: float, new: float) -> str:
    if old == new:
        return "same"
    return f"{new / old - 1:+.1%}" if old else "new"


def largest_changes(
    before: dict[str, int], after: dict[str, int], most: int, shown: Callable[[int], str]
) -> list[tuple[str, ...]]:
    pairs = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
    changed = sorted(pairs.items(), key=lambda item: -abs(item[1][1] - item[1][0]))
    return [
        (text.short_source(name), shown(old), shown(new), _change(old, new))
        for name, (old, new) in changed[:most]
        if old != new
    ]
