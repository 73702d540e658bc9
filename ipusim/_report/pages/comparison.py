"""Two reports side by side."""

from collections.abc import Callable

from ipusim._report import compare, text
from ipusim._report.pages import charts, document
from ipusim._report.pages.document import Markup, filled, joined, section, table
from ipusim._report.prediction import Prediction
from ipusim._report.units import format_bytes

_MOST_CHANGES = 15
_SIDE = """<div><p class="verdict $state"><strong>$side: it $verdict.</strong> $bottleneck
<small>$title</small></p></div>"""


def render(before: Prediction, after: Prediction) -> str:
    sides = {"Before": before, "After": after}

    def changes(
        name: str, heading: str, parts: compare.Parts, shown: Callable[[int], str]
    ) -> Markup:
        rows = compare.largest_changes(parts(before), parts(after), _MOST_CHANGES, shown)
        content = table(("", "Before", "After", "Change"), rows, "<>>>")
        return section(name, heading, content if rows else "Nothing has changed.")

    options = table(("Option", "Before", "After"), compare.changed_options(before, after), "<<<")
    figures = table(("", "Before", "After", "Change"), compare.figures(before, after), "<>>>")
    body = [
        Markup('<h1>Two reports side by side</h1><p class="quiet">Every figure is a prediction '),
        Markup("of ipusim's model, and none is a measurement.</p>"),
        _pair(*(_verdict(side, report) for side, report in sides.items())),
        section(
            "options",
            "Options that differ",
            options if before.options != after.options else "None.",
        ),
        _pair(
            section("figures", "Figures", figures),
            section("memory", "The fullest tile by purpose", Markup('<div id="purposes"></div>')),
        ),
        section(
            "curves", "The fullest tile over each program", Markup('<div id="liveness"></div>')
        ),
        _pair(
            changes("by_op", "Cycles by op", lambda r: r.cycles_by("op"), "{:,}".format),
            changes(
                "by_module", "Cycles by module", lambda r: r.cycles_by("module"), "{:,}".format
            ),
            changes("by_line", "Cycles by line", lambda r: r.cycles_by("line"), "{:,}".format),
            changes(
                "held", "The fullest tile by module", lambda r: r.memory_by("module"), format_bytes
            ),
        ),
    ]
    drawn = {"purposes": charts.purposes_of(sides), "liveness": charts.liveness_of(sides)}
    return document.page("Two reports: ipusim diff", joined(body), {"charts": drawn})


def _verdict(side: str, report: Prediction) -> Markup:
    said = {"verdict": text.verdict(report), "bottleneck": text.bottleneck(report)}
    return filled(_SIDE, state=report.verdict, side=side, title=text.title(report), **said)


def _pair(*parts: Markup) -> Markup:
    return filled('<div class="pair">$parts</div>', parts=joined(parts))
