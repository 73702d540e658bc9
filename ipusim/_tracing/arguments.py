"""The array arguments of one call of a user's function, flattened and named."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ipusim._tracing.shardings import explicit_sharding, sharding_of
from ipusim._tracing.values import leaf_names
from ipusim.ir.errors import Error
from ipusim.ir.mesh import Sharding
from ipusim.lowering.xla import compat

Position = int | str  # of a positional argument, or a keyword


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def as_tuple(chosen: Position | Iterable[Position] | None) -> tuple[Any, ...]:
    if chosen is None:
        return ()
    return (chosen,) if isinstance(chosen, int | str) else tuple(chosen)


def for_each_leaf(prefix: Any, tree: Any, what: str) -> list[Any]:
    try:
        entries, structure = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
        subtrees = structure.flatten_up_to(tree)  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise Error(f"{what} {prefix!r} is no prefix of {jax.tree.structure(tree)}.") from None
    pairs = zip(entries, subtrees, strict=True)
    return [entry for entry, below in pairs for _ in jax.tree.leaves(below)]


def _shape_of(x: Any) -> Any:
    """With what the type says of a mesh, in explicit mode or inside a `shard_map`."""
    aval = jax.typeof(x)
    if isinstance(aval, jax.ref.AbstractRef):
        return aval
    mesh = aval.sharding.mesh
    if not mesh.explicit_axes and not mesh.manual_axes:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=aval.weak_type)
    return aval


class Arguments:
    """Made under `jax.jit`, where the arguments that are not static hold tracers."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]):
        self._function, self.count = function, len(args)
        self.title = getattr(function, "__name__", "main").strip("<>")
        given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        self._titles = dict(enumerate(parameter_names(function)))
        dynamic = {k: v for k, v in given.items() if any(map(compat.is_tracer, jax.tree.leaves(v)))}
        self._static = {key: value for key, value in given.items() if key not in dynamic}
        self._positions = list(dynamic)
        leaves, self._tree = jax.tree.flatten(list(dynamic.values()))
        self.names: dict[Position, list[str]] = {
            key: leaf_names(value, self._title(key)) for key, value in dynamic.items()
        }
        names = [name for group in self.names.values() for name in group]
        self.shapes = {name: _shape_of(x) for name, x in zip(names, leaves, strict=True)}
        # Those that the arrays were given with. A tracer has one only in explicit mode.
        self.shardings: dict[str, Sharding] = {}

    def shardings_in(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Sharding]:
        """Of the arrays of a call like this one."""
        found = {
            name: explicit_sharding(jax.typeof(x))
            if compat.is_tracer(x)
            else sharding_of(getattr(x, "sharding", None), np.ndim(x))
            for name, x in zip(self.shapes, self.leaves(args, kwargs), strict=True)
        }
        return {name: sharding for name, sharding in found.items() if sharding}

    def with_shardings(self, shardings: dict[str, Sharding]) -> "Arguments":
        twin = copy.copy(self)
        twin.shardings = shardings
        return twin

    def per_leaf(self, prefix: Any) -> dict[str, Any]:
        """From a prefix of the positional arguments that are not static, such as `in_shardings`."""
        trees = tuple(tree for key, tree in self.trees().items() if isinstance(key, int))
        prefix = tuple(prefix) if isinstance(prefix, list) else prefix
        return dict(zip(self.shapes, for_each_leaf(prefix, trees, "in_shardings"), strict=False))

    def leaves(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The arrays of a call like this one, in the order of `shapes`."""
        return jax.tree.leaves(
            [args[k] if isinstance(k, int) else kwargs[k] for k in self._positions]
        )

    def call(self, *leaves: Any) -> Any:
        given: dict[Any, Any] = {**self._static, **self._unflatten(leaves)}
        args = [given.pop(position) for position in range(self.count)]
        return self._function(*args, **given)

    def trees(self) -> dict[Position, Any]:
        """The arguments that are not static, as trees of shapes."""
        return self._unflatten(self.shapes.values())

    def require(self, chosen: Collection[Position], what: str) -> None:
        known = {*range(-self.count, self.count), *self._titles.values(), *self.names}
        for position in (each for each in chosen if each not in known):
            raise Error(f"{what} has {position!r}, but the call has no such argument.")

    def names_at(self, chosen: Collection[Position]) -> list[str]:
        """The leaves of some arguments, each chosen by its number or by its name."""
        titles = {
            self._title(k % self.count if isinstance(k, int) and k < 0 else k) for k in chosen
        }
        return [
            name
            for key, names in self.names.items()
            if self._title(key) in titles
            for name in names
        ]

    def _unflatten(self, leaves: Iterable[Any]) -> dict[Position, Any]:
        return dict(zip(self._positions, jax.tree.unflatten(self._tree, leaves), strict=True))

    def _title(self, position: Position) -> str:
        return (
            position
            if isinstance(position, str)
            else self._titles.get(position, f"args/{position}")
        )
