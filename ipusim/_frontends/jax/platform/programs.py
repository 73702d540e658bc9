"""A program that JAX was about to compile, as a call of `ipusim.jit` would have it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim._frontends.jax.calls import Declared, TracedCall, trace_call
from ipusim._tracing.arguments import Arguments
from ipusim._tracing.shardings import sharding_of
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla import compat
from ipusim.lowering.xla.compat import Lowering
from ipusim.lowering.xla.devices import running_on
from ipusim.lowering.xla.numerics.faults import unwrap


def emulated(lowering: Lowering, target: Target, options: Options) -> Lowering:
    """The same program, by way of the IR. Its results lie where XLA would have left them."""
    lowering = lowering._replace(out_shardings=lowering.usual_out_shardings())

    def run(*leaves: Any) -> Any:
        return unwrap(_call(lowering, leaves, target, options).run(leaves))

    with running_on(lowering.devices):
        return lowering._replace(jaxpr=_traced(run, lowering))


def prepared(lowering: Lowering, target: Target, options: Options) -> Prepared:
    calls = []
    _traced(lambda *leaves: calls.append(_call(lowering, leaves, target, options)), lowering)
    return calls[0].prepared


def _traced(function: Callable[..., Any], lowering: Lowering) -> Any:
    return jax.make_jaxpr(function)(*lowering.jaxpr.in_avals)


def _call(
    lowering: Lowering, leaves: Sequence[Any], target: Target, options: Options
) -> TracedCall:
    def function(**given: Any) -> Any:
        return jaxpr_as_fun(lowering.jaxpr)(*(given[name] for name in names))

    names, function.__name__ = _names(lowering), _title(lowering)
    shardings = {
        name: sharding
        for name, x, given in zip(names, leaves, lowering.in_shardings, strict=True)
        if (sharding := sharding_of(given, len(getattr(x, "shape", ()))))
    }
    arguments = Arguments(function, (), dict(zip(names, leaves, strict=True)))
    donated = [name for name, is_donated in zip(names, lowering.donated, strict=True) if is_donated]
    declared = Declared(donated, out_shardings=list(lowering.out_shardings))
    if compat.mapped_name(lowering.jaxpr):  # a pmap says itself how it cuts them
        shardings, declared = {}, Declared(donated)
    return trace_call(arguments.with_shardings(shardings), target, options, declared)


def _names(lowering: Lowering) -> list[str]:
    """JAX's names, such as `params['w']`, in the form that reports use."""
    given = compat.argument_names(lowering.jaxpr)
    names: dict[str, None] = {}
    for number, text in enumerate(given):
        name = "/".join(re.findall(r"\w+", text or "")) or f"args/{number}"
        names[f"{name}/{number}" if name in names else name] = None
    return list(names)


def _title(lowering: Lowering) -> str:
    """A `pmap` is named after a wrapper, and its one body after the user's function."""
    return (compat.mapped_name(lowering.jaxpr) or lowering.name).strip("<>")
