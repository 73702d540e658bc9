"""What a search returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ipusim._core.options import Options
from ipusim._files import PathLike, write_text
from ipusim._report import Report
from ipusim._report.pages import plans as plans_page
from ipusim._report.parts import Candidate
from ipusim._report.prediction import TIGHT
from ipusim._report.units import format_bytes, format_number, format_seconds, format_table
from ipusim.ir.errors import Error

_MOST_PLANS = 10
# A slower plan is listed only if it saves IPUs, or at least this share of the fullest tile.
_WORTHWHILE_SAVING = 0.05
# A tight fit comes before a safe one only if it is this many times as fast.
_WORTH_A_RISK = 1.05
_WORTH_COPIES = 1.1  # and several slower copies before one program only if they do this much more


class NoPlanError(Error):
    """Nothing that was tried fits. `closest` is the attempt that came nearest, if any ran."""

    def __init__(self, message: str, closest: "Plan | None" = None) -> None:
        super().__init__(message)
        self.closest = closest


@dataclass(frozen=True, repr=False)
class Plan:
    """Options that can be run as they are, and the report that they give."""

    options: Options
    report: Report
    copies: int = 1  # of the program, that the IPUs could run side by side for more throughput

    @property
    def ipus(self) -> int:
        return self.report._ipus_used

    @property
    def fits(self) -> bool:
        return self.report.fits and self.report.fits_streaming_memory

    def rank(self) -> tuple[float, int, int, int]:
        """A key that sorts the fastest first, and of those the smallest and simplest."""
        report = self.report
        seconds = report.seconds * (_WORTH_A_RISK if report.margin < TIGHT else 1)
        return (
            seconds * (_WORTH_COPIES / self.copies if self.copies > 1 else 1),
            self.ipus,
            len(self.options.changed()),
            report.peak_tile_bytes,
        )

    def __repr__(self) -> str:
        time, memory = format_seconds(self.report.seconds), self.report.peak_tile_bytes
        return f"<Plan: {time}, {format_bytes(memory)} on the fullest tile, {self.options}>"


class Plans(list[Plan]):
    """Fastest first. Each of the others needs less memory or fewer IPUs than those before it."""

    _others: tuple[tuple[Options, Candidate], ...] = ()  # that were tried, without their reports

    @classmethod
    def best_of(cls, plans: Iterable[Plan]) -> "Plans":
        kept, tried = cls(), sorted(plans, key=Plan.rank)
        for plan in (plan for plan in tried if plan.fits):
            rivals = (faster.report.peak_tile_bytes for faster in kept if faster.ipus <= plan.ipus)
            leanest = min(rivals, default=float("inf"))
            if plan.report.peak_tile_bytes < leanest * (1 - _WORTHWHILE_SAVING):
                kept.append(plan)
        del kept[_MOST_PLANS:]
        listed = set(map(id, kept))
        kept._others = tuple((p.options, _candidate(p)) for p in tried if id(p) not in listed)
        return kept

    def to_html(self, spell: Callable[[Options], str] = "ipusim.{!r}".format) -> str:
        """A page of all that were tried, by memory and speed, and the profile of the best."""
        own = [(plan.options, _candidate(plan)) for plan in self]
        listed, others = (
            [each._replace(options=spell(options)) for options, each in pairs]
            for pairs in (own, self._others)
        )
        return plans_page.render(listed, others, self[0].report)

    def save(self, path: PathLike) -> None:
        """Write `to_html` to a file."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise Error(
                f"Plans are saved as a page, so end {path} with .html. Or save a `.report`."
            )
        write_text(path, self.to_html())

    def table(self, spell: Callable[[Options], str] = repr) -> str:
        rows = [("modelled time", "samples/s", "fullest tile", "verdict", "IPUs", "options")]
        for plan in self:
            report = plan.report
            rate = format_number(report.samples_per_second or 0)
            figures = format_seconds(report.seconds), rate, format_bytes(report.peak_tile_bytes)
            options = spell(plan.options) or "(defaults)"
            rows.append((*figures, report.verdict, str(plan.ipus), options))
        return "\n".join(format_table(rows, ">>><><"))

    def __repr__(self) -> str:
        return self.table()


def _candidate(plan: Plan) -> Candidate:
    report = plan.report
    figures = report.seconds, report.samples_per_second, report.peak_tile_bytes
    return Candidate("", *figures, report.verdict, plan.fits, plan.ipus)
