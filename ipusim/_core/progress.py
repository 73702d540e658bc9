"""One line on a terminal that says what a long wait is for. Logs and pipes get nothing."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

QUIET_SECONDS = 3.0
_REFRESH_SECONDS = 0.5


class _Waits(threading.local):
    def __init__(self) -> None:
        self.activities: list[str] = []  # the outermost first
        self.is_hidden = False


_waits = _Waits()


@contextlib.contextmanager
def shown(activity: str) -> Iterator[None]:
    """Waits may nest. The line gives the innermost activity, and the time since the first began."""
    activities = _waits.activities
    activities.append(activity)
    try:
        with (
            _line(activities) if len(activities) == 1 and _is_wanted() else contextlib.nullcontext()
        ):
            yield
    finally:
        activities.pop()


@contextlib.contextmanager
def hidden(is_hidden: bool = True) -> Iterator[None]:
    before, _waits.is_hidden = _waits.is_hidden, is_hidden or _waits.is_hidden
    try:
        yield
    finally:
        _waits.is_hidden = before


def _is_wanted() -> bool:
    is_open = not getattr(sys.stderr, "closed", False)
    is_terminal = is_open and getattr(sys.stderr, "isatty", bool)()
    return is_terminal and not _waits.is_hidden and os.environ.get("IPUSIM_PROGRESS") != "0"


@contextlib.contextmanager
def _line(activities: list[str]) -> Iterator[None]:
    done = threading.Event()
    writer = threading.Thread(target=_write, args=(sys.stderr, activities, done), daemon=True)
    writer.start()
    try:
        yield
    finally:
        done.set()
        writer.join()


def _write(terminal: TextIO, activities: list[str], done: threading.Event) -> None:
    """The cursor stays at the start of the line, so that a warning can take its place."""
    start, width = time.monotonic(), 0
    while not done.wait(_REFRESH_SECONDS if width else QUIET_SECONDS):
        text = f"ipusim: {''.join(activities[-1:])} ({time.monotonic() - start:.0f} s)"
        width = max(width, len(text))
        print(text.ljust(width), end="\r", file=terminal, flush=True)
    if width:
        print(" " * width, end="\r", file=terminal, flush=True)
