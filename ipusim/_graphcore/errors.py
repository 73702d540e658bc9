"""The exception types that PopART and PopXL programs catch. Each is an `ipusim.Error` too."""

import contextlib
from collections.abc import Iterator

from ipusim.ir.errors import Error, OutOfMemoryError


class popart_exception(Error):
    """A model or a session is malformed."""


class popart_internal_exception(popart_exception):
    pass


class popart_runtime_error(popart_exception):
    pass


class OutOfMemoryException(popart_exception, OutOfMemoryError):
    def getSummaryReport(self) -> str:
        return str(self)

    def getProfilePath(self) -> str:
        """Empty, as in the SDK when no profile was written."""
        return ""


class poplibs_exception(Error):
    pass


class poplar_exception(Error):
    pass


class poplar_runtime_error(poplar_exception):
    pass


class poplar_application_runtime_error(poplar_runtime_error):
    """A check failed while the program ran."""


# Where the two APIs raise one of Python's own types.


class BadValue(Error, ValueError):
    pass


class BadType(Error, TypeError):
    pass


class BadIndex(Error, IndexError):
    pass


class BadState(Error, RuntimeError):
    pass


class Unsupported(Error, NotImplementedError):
    pass


@contextlib.contextmanager
def as_popart_errors() -> Iterator[None]:
    """Turn what the IR, its passes and a run raise into the types above."""
    try:
        yield
    except Error as error:
        if type(error).__module__ == __name__:
            raise
        if isinstance(error, OutOfMemoryError):
            raise OutOfMemoryException(str(error)) from error
        if isinstance(error, FloatingPointError):
            raise poplar_application_runtime_error(str(error)) from error
        raise popart_exception(str(error)) from error
