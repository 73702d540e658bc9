"""`ipusim.settings`: choices for some ops of a JAX function, rather than for the whole program."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

from ipusim._core.options import Options
from ipusim._tracing.scopes import annotate
from ipusim.ir.errors import Error, suggest


@contextlib.contextmanager
def settings(**changes: Any) -> Iterator[None]:
    """Apply settings to the ops traced inside. Also works as a decorator.

    - `recompute`: True to compute the ops again for the backward pass, False never to.
    - `serialize_matmul`: an axis and a factor, such as `("output_channels", 4)`.
    - `in_place_priority`: who may overwrite a shared operand. Below zero, the ops never do.
    - `priority`: of the ops that are ready, the scheduler runs the highest first.
    - `trips`: how often a `while_loop` is expected to run, which a report then goes by.
    - `available_memory_proportion`, `partials`: as in `Options`.

    Outside ipusim's compiled functions it does nothing.
    """
    for name in changes.keys() - _CHECKS.keys():
        raise Error(f"Unknown setting {name!r}. {suggest(name, _CHECKS)}")
    with annotate(**{name: _CHECKS[name](name, value) for name, value in changes.items()}):
        yield


def _mark(name: str, value: Any) -> str:
    if not isinstance(value, bool):
        raise Error(f"The setting {name} is True or False, not {value!r}. Policies are Options.")
    return "marked" if value else "keep"


def _number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise Error(f"The setting {name} is a finite number, not {value!r}.")
    return float(value)


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise Error(f"The setting {name} is a whole number of 1 or more, not {value!r}.")
    return int(value)


def _like_option(option: str) -> Callable[[str, Any], Any]:
    return lambda _, value: getattr(Options(**{option: value}), option)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "recompute": _mark,
    "serialize_matmul": _like_option("matmul_serialization"),
    "in_place_priority": _number,
    "priority": _number,
    "trips": _count,
    "available_memory_proportion": _like_option("available_memory_proportion"),
    "partials": _like_option("partials"),
}
