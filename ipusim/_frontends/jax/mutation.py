"""Calls whose arguments are modules: what the function does to one is done to the caller's."""

import functools
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ipusim._frontends.jax import modules
from ipusim._tracing.arguments import Position
from ipusim.ir.errors import IpusimWarning


class NeedsBoxes(Exception):
    """Raised by the trace of a call with modules. Looking for them in every call would be slow."""


class _Returned(NamedTuple):
    changes: Any  # the `nnx.State` of the variables that have new values
    rebuilt: Any  # or boxes of all the NNX objects, if more than values has changed
    result: Any


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Same:
    """In a result, an NNX object that lies at this path in the arguments."""

    path: tuple[Any, ...]


class Boxing:
    """For one function. The `static` arguments, by number and by name, are left alone.

    With an `obstacle`, NNX objects are plain pytrees as they are to `jax.jit`, and a change of one
    gets a warning that names it.
    """

    def __init__(self, static: Collection[Position], donates: bool, obstacle: str = "") -> None:
        self._static, self._donates, self._obstacle, self.is_on = static, donates, obstacle, False

    def _dynamic(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        given = (None if {n, n - len(args)} & {*self._static} else x for n, x in enumerate(args))
        return list(given), {k: x for k, x in kwargs.items() if k not in self._static}

    def _mapped(self, change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        (positional, named), nodes = change(self._dynamic(args, kwargs))
        pairs = zip(args, positional, strict=True)
        return [old if new is None else new for old, new in pairs], kwargs | named, nodes

    def is_needed(self, args: Any, kwargs: Any) -> bool:
        return modules.has_modules(self._dynamic(args, kwargs), with_nnx=not self._obstacle)

    def boxed(self, args: Any, kwargs: Any) -> tuple[Any, Any, list[Any]]:
        return self._mapped(lambda tree: modules.boxed(tree, not self._obstacle), args, kwargs)

    def inside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, for arguments that may be boxed."""

        def call(*args: Any, **kwargs: Any) -> Any:
            nodes, plain = list[Any](), modules.nnx_objects(self._dynamic(args, kwargs))
            if self.is_on:
                args, kwargs, nodes = self._mapped(modules.unboxed, args, kwargs)
            watch, before = nodes and _Watch(nodes, self._donates), jax.tree.leaves(plain)
            result = function(*args, **kwargs)
            if self._obstacle and not _are_same(before, jax.tree.leaves(plain)):
                message = (
                    f"Changes to NNX arguments are lost {self._obstacle}. Return the module, or "
                    "train it with ipusim.Trainer."
                )
                warnings.warn(message, IpusimWarning, stacklevel=2)
            if modules.has_modules(result, with_nnx=False):
                result, self.is_on = modules.boxed(result, with_nnx=False)[0], True
            return watch.returned(result) if watch else result

        return functools.update_wrapper(call, function, updated=())

    def outside(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call`, which runs what `inside` gave, for the user's arguments."""

        def with_modules(*args: Any, **kwargs: Any) -> Any:
            if not self.is_on:
                try:
                    result = call(*args, **kwargs)
                    return plain_result(result) if self.is_on else result
                except (NeedsBoxes, TypeError):  # JAX refuses a leaf that is no array
                    if not self.is_needed(args, kwargs):
                        raise
                    self.is_on = True
            args, kwargs, nodes = self.boxed(args, kwargs)
            result = call(*args, **kwargs)
            return _applied(result, nodes) if nodes else plain_result(result)

        return with_modules


class _Watch:
    """Tells what a function has done to some NNX objects. Donated variables all come back."""

    def __init__(self, nodes: list[Any], donates: bool) -> None:
        self._nodes, self._graph = nodes, modules.nnx().graphdef(nodes)
        self._values = {} if donates else {p: jax.tree.leaves(x) for p, x in self._variables()}
        self._paths = {id(x): (path, x) for path, x in modules.nnx().iter_graph(nodes)}

    def _variables(self) -> Any:
        return modules.nnx().to_flat_state(modules.nnx().state(self._nodes))

    def returned(self, result: Any) -> _Returned:
        def marked(x: Any) -> Any:
            return _Same(self._paths[id(x)][0]) if modules.is_nnx(x) and id(x) in self._paths else x

        result = jax.tree.map(marked, result, is_leaf=modules.is_whole)
        if modules.nnx().graphdef(self._nodes) != self._graph:
            return _Returned(None, modules.boxed(self._nodes)[0], result)
        changes = {
            path: x
            for path, x in self._variables()
            if not _are_same(jax.tree.leaves(x), self._values.get(path, ()))
        }
        return _Returned(modules.nnx().from_flat_state(changes) if changes else None, None, result)


def _are_same(first: Collection[Any], second: Collection[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _applied(returned: _Returned, nodes: list[Any]) -> Any:
    leaves, tree = jax.tree.flatten(plain_result(returned), is_leaf=lambda x: type(x) is _Same)
    if _Same in map(type, leaves):
        known = dict(modules.nnx().iter_graph(nodes))
        leaves = [known[x.path] if type(x) is _Same else x for x in leaves]
    if returned.changes is not None:
        modules.nnx().update(nodes, returned.changes)
    elif returned.rebuilt is not None:
        for old, new in zip(nodes, modules.unboxed(returned.rebuilt)[0], strict=True):
            _make_like(old, new, set())
    return jax.tree.unflatten(tree, leaves)


def _make_like(old: Any, new: Any, done: set[int]) -> None:
    """In place, so that whoever holds a part of `old` sees the change."""
    if id(old) in done:
        return
    done.add(id(old))
    if isinstance(old, modules.nnx().Variable):
        old.update_from_state(new)
        return
    for name in vars(old).keys() - vars(new).keys():
        delattr(old, name)
    for name, value in vars(new).items():
        if modules.is_nnx(value) and type(own := vars(old).get(name)) is type(value):
            _make_like(own, value, done)
        else:
            vars(old)[name] = value


def plain_result(result: Any) -> Any:
    return modules.unboxed(result.result if isinstance(result, _Returned) else result)[0]
