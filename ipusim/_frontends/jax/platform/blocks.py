"""`ipusim.emulate` and `ipusim.report`."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from ipusim._core import runs
from ipusim._core.options import Options, resolve
from ipusim._frontends.jax.jit import CompiledFunction, jit
from ipusim._frontends.jax.platform import backend, hook, programs
from ipusim.ir.errors import Error
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla import compat

if TYPE_CHECKING:
    from ipusim._report import Report

_numbers = itertools.count(1)


@functools.cache
def _cache_key() -> Any:
    """So that what JAX has compiled outside a block is not used inside, nor the other way."""
    return jax.make_user_context(0)


@contextlib.contextmanager
def emulate(target: str | Target = "gc200", options: Options | None = None) -> Iterator[runs.Run]:
    """Emulate every program that this thread compiles inside. `.reports` has one for each."""
    run, outer = runs.Run(targets.target(target), resolve(options)), runs.blocks.run
    hook.install()
    backend.register()
    runs.blocks.run = run
    try:
        with _cache_key()(next(_numbers)):
            yield run
    finally:
        runs.blocks.run = outer


def report(
    jitted: Any,
    /,
    *args: Any,
    target: str | Target | None = None,
    options: Options | None = None,
    **kwargs: Any,
) -> "Report":
    """The report of a call of what `jax.jit`, `jax.pmap`, `nnx.jit` or `eqx.filter_jit` gave.

    Nothing runs, and shapes are enough.
    """
    if isinstance(jitted, CompiledFunction):
        if target is not None or options is not None:
            raise Error(
                "A function from ipusim.jit has its own target and options. Set them there."
            )
        return jitted.report(*args, **kwargs)
    run = runs.current()
    machine = targets.target((run.target if run else "gc200") if target is None else target)
    chosen = resolve(options or (run.options if run else None))
    if not hasattr(jitted, "lower"):
        return jit(jitted, target=machine, options=chosen).report(*args, **kwargs)
    lowering = compat.lowering_of(lambda: jitted.lower(*args, **kwargs))
    with hook.suspended():
        return programs.prepared(lowering, machine, chosen).report
