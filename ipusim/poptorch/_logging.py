"""The logger `poptorch::python` and its levels."""

import logging
import os
import sys

from ipusim._graphcore.errors import BadValue
from ipusim.ir.errors import suggest

_LEVELS = {
    "TRACE": logging.DEBUG,
    "TRACE_ALL": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "DEBUG_IR": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL,
}
_NAMES = {0: "TRACE", 1: "DEBUG", 2: "INFO", 3: "WARN", 4: "ERR", 6: "OFF"}


class _ToStandardError(logging.Handler):
    """Looks `sys.stderr` up for each line, so that it follows a redirection."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(
                f"[{record.name}] [{record.levelname.lower()}]",
                self.format(record),
                file=sys.stderr,
            )
        except Exception:
            self.handleError(record)


def setLogLevel(level: str | int) -> None:
    """Set the level by name or number: TRACE 0, DEBUG 1, INFO 2, WARN 3, ERR 4 or OFF 6."""
    if isinstance(level, int):
        if level not in _NAMES:
            raise BadValue(f"Invalid log level integer {level}. {suggest(level, _NAMES)}")
        level = _NAMES[level]
    logger.setLevel(_level_named(level))


def setPopartLogLevel(level: str) -> None:
    """Check the name only: no PopART runs underneath, so there is no log of it."""
    _level_named(level)


def _level_named(name: str) -> int:
    if not isinstance(name, str) or name not in _LEVELS:
        raise BadValue(f"Unknown log level: {name}. {suggest(name, _NAMES.values())}")
    return _LEVELS[name]


logger = logging.getLogger("poptorch::python")
logger.addHandler(_ToStandardError())
setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")
