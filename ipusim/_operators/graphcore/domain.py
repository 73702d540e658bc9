"""The domain's name, and what its operators need to know of the program around them."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ipusim._operators.registry import operator

DOMAIN = "ai.graphcore"

graphcore = functools.partial(operator, domain=DOMAIN)


@dataclass(frozen=True)
class Surroundings:
    replicas: int | None = 1  # None while a model is built, before a session has chosen
    strided_groups: bool = False  # of group normalization


_SURROUNDINGS = contextvars.ContextVar("surroundings", default=Surroundings())  # noqa: B039


def surroundings() -> Surroundings:
    return _SURROUNDINGS.get()


@contextlib.contextmanager
def surrounded_by(given: Surroundings) -> Iterator[None]:
    token = _SURROUNDINGS.set(given)
    try:
        yield
    finally:
        _SURROUNDINGS.reset(token)
