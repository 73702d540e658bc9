"""The exception types that PopTorch programs catch. Each is an `ipusim.Error` too."""

import contextlib
from collections.abc import Iterator

from ipusim.ir import errors
from ipusim.lowering.xla.numerics.faults import ArithmeticFault


class Error(errors.Error):
    def __init__(
        self, message: str = "", type: str = "poptorch_py_error", location: str = ""
    ) -> None:
        super().__init__(message)
        self.message, self.type, self.location = message, type, location


class RecoverableError(Error):
    recovery_action = ""


class UnrecoverableError(Error):
    pass


class Refused(errors.Error, AssertionError):
    """Where PopTorch fails an assertion."""


def createPoptorchError(msg: str) -> Error:
    return Error(msg)


@contextlib.contextmanager
def as_poptorch_errors() -> Iterator[None]:
    """Refusals that programs catch by one of Python's own types stay as they are."""
    try:
        yield
    except errors.Error as error:
        if type(error) not in (errors.Error, errors.GraphError, ArithmeticFault):
            raise
        raise Error(str(error)).with_traceback(error.__traceback__) from None
