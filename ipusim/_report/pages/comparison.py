"""Two reports side by side."""

from collections.abc import Callable

from ipusim._report import compare, text
from ipusim._report.pages import charts, document
from ipusim._report.pages.document import Markup, filled, joined, meter, section, table
from ipusim._report.prediction import Prediction
from ipusim._report.units import format_bytes

_MOST_CHANGES = 15
_HEADER = ("", "Before", "After", "Change")
_TOP = """<h1>Two reports side by side</h1>
<p class="quiet">Every figure is a prediction of ipusim's model, and none is a measurement.</p>"""
_SIDE = """<p class="verdict $state"><strong>$side: it $verdict.</strong> $bottleneck
<small>$title</small></p>"""


def render(before: Prediction, after: Prediction) -> str:
    sides = {"Before": before, "After": after}

    def changes(heading: str, parts: compare.Parts, shown: Callable[[int], str]) -> Markup:
        rows = compare.largest_changes(parts(before), parts(after), _MOST_CHANGES, shown)
        content = table(_HEADER, rows, "<>>>") if rows else "Nothing has changed."
        return section(heading.lower().replace(" ", "_"), heading, content)

    changed = compare.changed_options(before, after)
    options = table(("Option", "Before", "After"), changed, "<<<") if changed else "None."
    body = [
        Markup(_TOP),
        _pair(*(_verdict(side, report) for side, report in sides.items())),
        _pair(
            section("figures", "Figures", table(_HEADER, compare.figures(before, after), "<>>>")),
            section("purposes", "The fullest tile by purpose", _purposes(before, after)),
        ),
        section("options", "Options that differ", options),
        section("curves", "The fullest tile over each program", Markup('<div id="live"></div>')),
        _pair(
            changes("Cycles by op", lambda report: report.cycles_by("op"), "{:,}".format),
            changes("Cycles by module", lambda report: report.cycles_by("module"), "{:,}".format),
            changes("Cycles by line", lambda report: report.cycles_by("line"), "{:,}".format),
            changes("Memory by module", lambda report: report.memory_by("module"), format_bytes),
        ),
    ]
    drawn = {"live": charts.liveness_of(sides)}
    return document.page("Two reports: ipusim diff", joined(body), {"charts": drawn})


def _verdict(side: str, report: Prediction) -> Markup:
    said = {"verdict": text.verdict(report), "bottleneck": text.bottleneck(report)}
    return filled(_SIDE, state=report.verdict, side=side, title=text.title(report), **said)


def _purposes(before: Prediction, after: Prediction) -> Markup:
    old, new = before.memory_by("purpose"), after.memory_by("purpose")
    most = max([1, *old.values(), *new.values()])

    def bar(nbytes: int) -> Markup:
        return meter(nbytes / most, format_bytes(nbytes))

    rows = [(name, bar(old.get(name, 0)), bar(new.get(name, 0))) for name in old | new]
    return table(_HEADER[:3], rows, "<<<")


def _pair(*parts: Markup) -> Markup:
    return filled('<div class="pair">$parts</div>', parts=joined(parts))
