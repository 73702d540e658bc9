"""A stretch of a user's script whose programs are emulated, and their reports."""

import os
import re
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from ipusim._core.options import Options
from ipusim.ir.errors import Error
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target

if TYPE_CHECKING:
    from ipusim._report import Report


class Run:
    """`reports` has one for each program, in the order in which they were compiled."""

    def __init__(
        self, target: Target, options: Options, folder: Path | None = None, is_read: bool = True
    ) -> None:
        self.is_read = is_read  # or else nobody could see its reports, and none are kept
        self.is_report_only = False  # variables keep no data, and the first session ends the run
        self.target, self.options, self._folder = target, options, folder
        self.reports: list[Report] = []
        self._lock, self._known = threading.Lock(), set[tuple[str, str]]()
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"Cannot keep reports in {folder}: {error.strerror}.") from None

    def add(self, report: "Report", program_hash: str) -> None:
        with self._lock:
            if (key := (report.name, program_hash)) in self._known:
                return  # JAX compiles a program again when its arguments move
            self._known.add(key)
            self.reports.append(report)
            if self._folder:
                report.save(self._folder / _next_name(self._folder, report.name))


def _next_name(folder: Path, title: str) -> str:
    """Numbered after the reports that are there, so that none of an earlier run is lost."""
    numbers = (re.match(r"(\d+)-", path.name) for path in folder.glob("*.json"))
    last = max((int(number[1]) for number in numbers if number), default=0)
    word = re.sub(r"\W+", "_", title)[:60]
    return f"{last + 1:03}-{word}.json"


class _Blocks(threading.local):
    run: Run | None = None


blocks = _Blocks()  # the innermost `ipusim.emulate` of each thread
of_process: Run | None = None


def current() -> Run | None:
    return blocks.run or of_process


def is_report_only() -> bool:
    return of_process is not None and of_process.is_report_only


class Reported(BaseException):
    """Ends a script, past its own `except Exception`."""


def start() -> Run:
    """The run of the whole process, as the environment describes it."""
    global of_process
    if of_process is None:
        folder = Path(name) if (name := os.environ.get("IPUSIM_REPORTS")) else None
        target = stated_target() or targets.target("gc200")
        of_process = Run(target, Options(), folder, is_read=bool(folder))
    return of_process


def stated_target() -> Target | None:
    try:
        return targets.target(name) if (name := os.environ.get("IPUSIM_TARGET")) else None
    except Error as error:
        raise Error(f"IPUSIM_TARGET: {error}") from None
