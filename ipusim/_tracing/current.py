"""The target that the function being traced will run on."""

import contextlib
import contextvars
from collections.abc import Iterator

from ipusim.lowering.tiles.targets import Target

_TARGET: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


def current_target() -> Target | None:
    return _TARGET.get()


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    token = _TARGET.set(target)
    try:
        yield
    finally:
        _TARGET.reset(token)
