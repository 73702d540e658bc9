"""PopXL's own exception."""

from ipusim.ir.errors import Error

__all__ = ["UndefinedValue"]


class UndefinedValue(Error):
    """A property, such as a tensor's IPU, cannot be inferred yet."""
