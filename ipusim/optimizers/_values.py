"""Checks on the numbers and weight names that configure an optimizer."""

import fnmatch
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ipusim import _literals
from ipusim.ir.errors import Error, suggest
from ipusim.lowering.xla.compat import is_tracer


class Range(NamedTuple):
    description: str
    holds: Callable[[float], bool]


NON_NEGATIVE = Range("0 or more", lambda value: value >= 0)
POSITIVE = Range("above 0", lambda value: value > 0)
FRACTION = Range("between 0 and 1", lambda value: 0 <= value <= 1)
BELOW_ONE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)


def check_number(name: str, value: Any, allowed: Range) -> None:
    if is_tracer(value):
        return
    try:
        number = math.nan if isinstance(value, str | bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and allowed.holds(number)):
        raise Error(f"{name} must be a finite number that is {allowed.description}, not {value!r}.")


def select_weights(pattern: str, names: Sequence[str], user: str) -> list[int]:
    """Positions of the weight called `pattern`, or else of those under it or matching it."""
    found = _matches(pattern, names)
    # Optax finds the layout of a state by calling `init` on a tree without weights.
    if names and not found and not _matches(pattern, _literals.beside(names)):
        raise Error(f"{user} names {pattern!r}, which is no weight. {suggest(pattern, names)}")
    return found


def _matches(pattern: str, names: Sequence[str]) -> list[int]:
    if pattern in names:
        return [names.index(pattern)]
    return [
        position
        for position, name in enumerate(names)
        if name.startswith(pattern.rstrip("/") + "/")
        or fnmatch.fnmatchcase(name, pattern)
        or fnmatch.fnmatchcase(name, f"{pattern}/*")
    ]
