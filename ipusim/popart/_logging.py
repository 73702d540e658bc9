"""PopART's loggers, on Python's `logging`."""

import logging
import warnings

from ipusim._graphcore.errors import popart_exception
from ipusim.ir.errors import IpusimWarning, suggest

_LEVELS = {
    "TRACE": logging.DEBUG - 1,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "WARNING": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}


class Logger:
    def __init__(self, name: str = "all") -> None:
        self._logger = logging.getLogger("ipusim.popart" + ("" if name == "all" else f".{name}"))
        self.debug, self.info = self._logger.debug, self._logger.info
        self.warn, self.error = self._logger.warning, self._logger.error
        self.critical = self._logger.critical

    def setLevel(self, level: str) -> None:
        if str(level).upper() not in _LEVELS:
            raise popart_exception(f"Unknown logging level {level!r}. {suggest(level, _LEVELS)}")
        self._logger.setLevel(_LEVELS[level.upper()])


def getLogger(name: str = "all") -> Logger:
    return Logger(name)


def initializePoplarDebugInfo(filename: str, format: str = "json") -> None:
    message = f"Only Poplar could write {filename}. A session's report() has each op's origin."
    warnings.warn(message, IpusimWarning, stacklevel=2)


def closePoplarDebugInfo() -> None:
    """Nothing was opened."""
