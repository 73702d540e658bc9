"""Modules of Flax NNX and Equinox, as pytrees of nothing but arrays and back.

Neither library is imported here: one that the user has not imported has no modules.
"""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from ipusim._tracing.values import leaf_names


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Box:
    """In a module's place: its arrays, by name, and all else that makes it."""

    names: tuple[str, ...]
    arrays: Sequence[Any]
    structure: Hashable

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Hashable]:
        keys = map(jax.tree_util.DictKey, self.names)
        return list(zip(keys, self.arrays, strict=True)), (self.names, self.structure)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Sequence[Any]) -> "Box":
        return cls(static[0], tuple(arrays), static[1])


class _Filtered(NamedTuple):
    """Of an Equinox module."""

    tree: Any
    others: tuple[tuple[int, type, Any], ...]  # the leaves that are no arrays, by position


class Shared(NamedTuple):
    """Of the NNX objects of one tree. They are split as one, since they may share variables."""

    graph: Any
    states: Any  # the structure of their state
    number: int


def nnx() -> Any:
    module = sys.modules.get("flax.nnx")
    return module if hasattr(module, "split") else None


def is_nnx(x: Any) -> bool:
    return bool(nnx()) and isinstance(x, nnx().Pytree | nnx().Variable)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def needs_filter(x: Any) -> bool:
    """One of nothing but arrays and floats is an ordinary pytree."""
    library = sys.modules.get("equinox")
    is_module = library is not None and isinstance(x, library.Module)
    return is_module and not all(is_array(y) or type(y) is float for y in jax.tree.leaves(x))


def is_whole(x: Any) -> bool:
    """What `nnx.split` gave is the user's own way to a pure function, and stays as it is."""
    return is_nnx(x) or needs_filter(x) or (bool(nnx()) and isinstance(x, nnx().State))


def has_modules(tree: Any, with_nnx: bool = True) -> bool:
    if not (nnx() or "equinox" in sys.modules):
        return False
    leaves = jax.tree.leaves(tree, is_leaf=is_whole)
    return any((with_nnx and is_nnx(x)) or needs_filter(x) for x in leaves)


def nnx_objects(tree: Any) -> list[Any]:
    return list(filter(is_nnx, jax.tree.leaves(tree, is_leaf=is_whole))) if nnx() else []


def boxed(tree: Any, with_nnx: bool = True) -> tuple[Any, list[Any]]:
    """The tree with a `Box` for each module, and the NNX objects among those."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_whole)
    nodes = list(filter(is_nnx, leaves)) if with_nnx else []
    boxes = iter(_nnx_boxes(nodes))
    leaves = [
        next(boxes) if nodes and is_nnx(x) else filtered(x) if needs_filter(x) else x
        for x in leaves
    ]
    return jax.tree.unflatten(structure, leaves), nodes


def unboxed(tree: Any) -> tuple[Any, list[Any]]:
    """The inverse of `boxed`."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_box)
    shared = [x for x in leaves if is_box(x) and isinstance(x.structure, Shared)]
    shared.sort(key=lambda box: box.structure.number)
    nodes = []
    if shared:
        graph, states, _ = shared[0].structure
        state = jax.tree.unflatten(states, [x for box in shared for x in box.arrays])
        nodes = nnx().merge(graph, state)

    def opened(box: Box) -> Any:
        if isinstance(box.structure, Shared):
            return nodes[box.structure.number]
        assert isinstance(box.structure, _Filtered)
        found = list(box.arrays)
        for position, _, other in box.structure.others:
            found.insert(position, other)
        return jax.tree.unflatten(box.structure.tree, found)

    return jax.tree.unflatten(structure, [opened(x) if is_box(x) else x for x in leaves]), nodes


def is_box(x: Any) -> bool:
    return isinstance(x, Box)


def filtered(module: Any) -> Box:
    leaves, tree = jax.tree.flatten(module)
    arrays = {name: x for name, x in zip(leaf_names(module), leaves, strict=True) if is_array(x)}
    others = tuple((n, type(x), x) for n, x in enumerate(leaves) if not is_array(x))
    return Box(tuple(arrays), tuple(arrays.values()), _Filtered(tree, others))


def _nnx_boxes(nodes: list[Any]) -> list[Box]:
    if not nodes:
        return []
    graph, state = nnx().split(nodes)
    states, owned = jax.tree.structure(state), []
    for number in range(len(nodes)):
        own = state.get(number, ())
        names = tuple(name.removesuffix("/value") for name in leaf_names(own))
        owned.append(Box(names, tuple(jax.tree.leaves(own)), Shared(graph, states, number)))
    return owned
