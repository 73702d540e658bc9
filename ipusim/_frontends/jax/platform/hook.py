"""Catches each program as JAX lowers it, and decides whether it is one to emulate."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from ipusim._core import runs
from ipusim._frontends.jax.platform import programs
from ipusim.lowering.xla import compat
from ipusim.lowering.xla.compat import Lowering

emulated_clients: list[Any] = []  # all programs for these are emulated, in a block or not

_PACKAGE = __file__.split(f"_frontends{os.sep}")[0]
# What is traced from these has been through the IR already.
_FRONT_ENDS = ("_core", "_frontends", "_tracing", "popart", "poptorch", "popxl")
_EMULATORS = (
    *(_PACKAGE + name + os.sep for name in _FRONT_ENDS),
    os.path.dirname(compat.__file__) + os.sep,
)


class _State(threading.local):
    is_busy = False


_state = _State()


@functools.cache
def install() -> None:
    compat.intercept_lowering(_replacement)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    before, _state.is_busy = _state.is_busy, True
    try:
        yield
    finally:
        _state.is_busy = before


def _replacement(lowering: Lowering) -> Lowering:
    run = runs.current()
    is_on_ipu = runs.blocks.run or lowering.devices[0].client in emulated_clients
    if run is None or _state.is_busy or not is_on_ipu or not _is_users(lowering):
        return lowering
    with suspended():
        return programs.emulated(lowering, run.target, run.options)


def _is_users(lowering: Lowering) -> bool:
    """False for an eager call of `jax.numpy`, unless it holds a user's code, as a `scan` does."""
    equations = compat.open_jaxpr(lowering.jaxpr)[0].eqns
    if lowering.is_jaxs_own:
        equations = [inner for eqn in equations for inner in compat.inner_equations(eqn)]
    if author := _author(equations):
        return not author.startswith(_EMULATORS)
    return not lowering.is_jaxs_own and bool(equations)


def _author(equations: Iterable[JaxprEqn]) -> str | None:
    """The file of the outermost function that traced any of these, apart from JAX's own."""
    for eqn in equations:
        callers = compat.callers_outside_jax(eqn)
        if found := callers[-1].co_filename if callers else _author(compat.inner_equations(eqn)):
            return found
    return None
