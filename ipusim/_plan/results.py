"""What a search returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ipusim._core.options import Options
from ipusim._report import Report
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
        return self.report.replicas * len(self.report.ipus)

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

    @classmethod
    def best_of(cls, plans: Iterable[Plan]) -> "Plans":
        kept = cls()
        for plan in sorted((plan for plan in plans if plan.fits), key=Plan.rank):
            rivals = (faster.report.peak_tile_bytes for faster in kept if faster.ipus <= plan.ipus)
            leanest = min(rivals, default=float("inf"))
            if plan.report.peak_tile_bytes < leanest * (1 - _WORTHWHILE_SAVING):
                kept.append(plan)
        del kept[_MOST_PLANS:]
        return kept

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
