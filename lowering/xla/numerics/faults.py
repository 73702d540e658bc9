"""How a check that failed inside a jitted function becomes an exception in its caller.

A host callback could raise, but JAX would replace the exception with one of its own. So the
function returns its fault beside its result, and the caller unwraps the pair.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ipusim.ir.errors import Error
from ipusim.lowering.xla import compat


class ArithmeticFault(Error, FloatingPointError):
    """A check failed while the program ran."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fault:
    """`code` is 0 or the position, from 1, of a message. It may have an entry for each replica."""

    code: Any
    messages: tuple[str, ...] = field(metadata={"static": True})


class Checked(NamedTuple):
    result: Any
    fault: Fault


def checked(result: Any, fault: Fault | None) -> Any:
    """What a jitted function returns, for its caller to `unwrap`."""
    return result if fault is None else Checked(result, fault)


def unwrap(returned: Any) -> Any:
    """The result, unless a check failed."""
    if type(returned) is not Checked:
        return returned
    code = returned.fault.code
    if compat.is_tracer(code):  # the caller is being traced, and has no host to return to
        jax.debug.callback(_raise, returned.fault)
    elif not isinstance(code, jax.ShapeDtypeStruct):
        _raise(returned.fault)
    return returned.result


def _raise(fault: Fault) -> None:
    codes = np.ravel(np.asarray(fault.code))
    if codes.any():
        raise ArithmeticFault(fault.messages[codes[codes > 0][0] - 1])
