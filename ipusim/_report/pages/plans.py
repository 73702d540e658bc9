"""The candidates of a search, above the profile of the best."""

from collections.abc import Sequence

from ipusim._report.pages import charts, document, profile
from ipusim._report.pages.document import Markup, filled, joined, meter, section, table
from ipusim._report.parts import Candidate
from ipusim._report.prediction import Prediction
from ipusim._report.units import format_bytes, format_number, format_seconds

_HEADER = ("", "Modelled time", "Samples/s", "Fullest tile", "Verdict", "IPUs", "Options")
_COPY = '<button class="copy">Copy</button><code>$options</code>'


def render(listed: Sequence[Candidate], others: Sequence[Candidate], best: Prediction) -> str:
    room = best.target.bytes_per_tile

    def rows(candidates: Sequence[Candidate], first: int) -> Markup:
        cells = [
            (
                number,
                format_seconds(each.seconds),
                format_number(each.samples_per_second) if each.samples_per_second else "",
                meter(
                    each.tile_bytes / room, format_bytes(each.tile_bytes), each.tile_bytes > room
                ),
                each.verdict,
                each.ipus,
                filled(_COPY, options=each.options),
            )
            for number, each in enumerate(candidates, first)
        ]
        return table(_HEADER, cells, ">>><<><")

    heading = f"Plans for {best.name} on {best.target.name}"
    body = [
        filled(
            '<h1>$heading</h1><p class="quiet">The profile of plan 1 follows.</p>', heading=heading
        ),
        section(
            "chart", "Each candidate by memory and speed", Markup('<div id="candidates"></div>')
        ),
        section("plans", "Plans, the best first", rows(listed, 1)),
        section("others", "The other candidates", rows(others, len(listed) + 1)) if others else "",
        profile.body(best),
    ]
    data = profile.data(best)
    data["charts"]["candidates"] = charts.candidates(listed, others, room)
    return document.page(f"{heading}: ipusim", joined(body), data, profile.SCRIPTS)
