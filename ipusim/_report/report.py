"""`Report`: what the model predicts for one call or training step."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ipusim._files import PathLike, write_text
from ipusim._report import exports, storage, text
from ipusim._report.pages import document, profile
from ipusim._report.prediction import Prediction
from ipusim.ir.errors import Error, suggest


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Prediction):
    """Memory and time on an IPU system, all of it modelled and none of it measured.

    Replicas are alike, so everything but `samples` describes one replica. docs/reports.md explains
    each field.
    """

    def overflow_message(self) -> str:
        """Where and when memory peaks, and what fills it then."""
        return text.overflow(self)

    def to_json(self) -> str:
        return storage.to_json(self)

    def to_html(self) -> str:
        """The profile, as one self-contained page."""
        return profile.render(self)

    def save(
        self, path: PathLike, format: Literal["json", "html", "csv", "trace"] | None = None
    ) -> None:
        """Write the report as `.json`, `.html`, `.csv` or, for Perfetto, `.trace.json`."""
        writers: dict[str, Callable[[Report], str]] = {
            "json": Report.to_json,
            "html": Report.to_html,
            "csv": exports.to_csv,
            "trace": exports.to_trace,
        }
        chosen = format or _format_of(path)
        if chosen not in writers:
            raise Error(f"Unknown report format {chosen!r}. {suggest(chosen, writers)}")
        write_text(path, writers[chosen](self))

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Read a report that was saved as JSON."""
        return storage.load(cls, path)

    def __getstate__(self) -> dict[str, object]:
        # A copy for another process, such as a sweep's, cannot take the program along.
        return {**vars(self), "_find_fixes": None}

    def _repr_html_(self) -> str:
        return document.in_frame(self.to_html())

    def __repr__(self) -> str:
        return text.summary(self)


def _format_of(path: PathLike) -> str:
    name = Path(path).name.lower()
    endings = {".trace.json": "trace", ".trace": "trace", ".json": "json", ".csv": "csv"}
    for ending, format in (endings | {".html": "html", ".htm": "html"}).items():
        if name.endswith(ending):
            return format
    raise Error(
        f"Cannot tell what to write to {os.fspath(path)}. "
        "End its name with .json, .html, .csv or .trace.json."
    )
