"""The names of PopTorch's compiled module that programs use."""

import enum

from ipusim.poptorch._capture import isRunningOnIpu as isCompilingWithDispatcher
from ipusim.poptorch._errors import Error, RecoverableError, UnrecoverableError

__all__ = [
    "Error",
    "RecoverableError",
    "TestErrorType",
    "UnrecoverableError",
    "isCompilingWithDispatcher",
]

TestErrorType = enum.Enum(
    "TestErrorType",
    "Poptorch Popart PopartInternal Poplibs PoplarUnrecoverable PoplarUnknown "
    "PoplarRecoverableFullReset PoplarLinkError",
    start=0,
)
