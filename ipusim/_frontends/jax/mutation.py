"""Calls whose arguments are modules: what the function does to one is done to the caller's."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax

from ipusim._frontends.jax import modules
from ipusim._tracing.arguments import Position


class NeedsBoxes(Exception):
    """Raised by the trace of a call with modules. Looking for them in every call would be slow."""


class _Returned(NamedTuple):
    changes: Any  # the `nnx.State` of the variables that are new, or have new values
    result: Any


class Boxing:
    """For one function. The `static` arguments, by number and by name, are left alone."""

    def __init__(self, static: Collection[Position]) -> None:
        self._static, self.is_on = static, False

    def _dynamic(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        given = (None if {n, n - len(args)} & {*self._static} else x for n, x in enumerate(args))
        return list(given), {k: x for k, x in kwargs.items() if k not in self._static}

    def _mapped(self, change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        (positional, named), nodes = change(self._dynamic(args, kwargs))
        positional = [
            old if new is None else new for old, new in zip(args, positional, strict=True)
        ]
        return positional, kwargs | named, nodes

    def is_needed(self, args: Any, kwargs: Any) -> bool:
        return modules.has_modules(self._dynamic(args, kwargs))

    def boxed(self, args: Any, kwargs: Any) -> tuple[Any, Any, list[Any]]:
        return self._mapped(modules.boxed, args, kwargs)

    def inside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, for arguments that may be boxed."""

        def call(*args: Any, **kwargs: Any) -> Any:
            dynamic = jax.tree.leaves(self._dynamic(args, kwargs), is_leaf=modules.is_box)
            if not any(map(modules.is_box, dynamic)):
                return function(*args, **kwargs)
            args, kwargs, nodes = self._mapped(modules.unboxed, args, kwargs)
            before = {path: jax.tree.leaves(x) for path, x in _variables(nodes).items()}
            result = modules.boxed(function(*args, **kwargs), with_nnx=False)[0]
            changes = {
                path: x
                for path, x in _variables(nodes).items()
                if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, ())))
            }
            return _Returned(modules.nnx().from_flat_state(changes), result) if changes else result

        return functools.update_wrapper(call, function, updated=())

    def outside(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, which runs what `inside` gave, for the user's arguments."""

        def with_modules(*args: Any, **kwargs: Any) -> Any:
            if not self.is_on:
                try:
                    return call(*args, **kwargs)
                except (NeedsBoxes, TypeError):  # JAX refuses a leaf that is no array
                    if not self.is_needed(args, kwargs):
                        raise
                    self.is_on = True
            args, kwargs, nodes = self.boxed(args, kwargs)
            result = call(*args, **kwargs)
            if isinstance(result, _Returned):
                modules.nnx().update(nodes, result.changes)
            return plain_result(result)

        return with_modules


def plain_result(result: Any) -> Any:
    return modules.unboxed(result.result if isinstance(result, _Returned) else result)[0]


def _variables(nodes: list[Any]) -> dict[Any, Any]:
    return dict(modules.nnx().to_flat_state(modules.nnx().state(nodes))) if nodes else {}
