"""The exception types that PopTorch programs catch. Each is an `ipusim.Error` too."""

from ipusim.ir import errors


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
