"""The values that stand for a tensor of data-dependent size, and for its shape."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from ipusim._operators.errors import DataDependentError, NodeError, describe_node
from ipusim._operators.node import Node
from ipusim._operators.values import Tensor, Value, along

Counts = Sequence[Tensor | None]
"""For each axis, a traced scalar that says how much of it is real, or None if all of it is."""


@dataclass(frozen=True, eq=False)
class Origin:
    """The node at which a size began to depend on the data, and that data."""

    name: str
    operands: Sequence[Tensor]

    def demand(self, node: Node) -> NoReturn:
        """Has the model compiled per value of the inputs behind the size, if they are small."""
        with contextlib.suppress(DataDependentError):
            node.host_value(list(self.operands))
        raise DataDependentError(f"it needs the data-dependent shape of {self.name}")

    def refuse(self, node: Node) -> NoReturn:
        with contextlib.suppress(DataDependentError):
            self.demand(node)
        raise NodeError(
            f"{describe_node(node.proto)} cannot take the result of {self.name}, which has a "
            "data-dependent shape and is padded to its largest. End the model before this node, "
            "or compute with a mask in place of the selection"
        )


@dataclass(frozen=True, eq=False)
class Bounded:
    """It is no array, so that code that does not know it cannot compute with it."""

    data: Tensor
    origin: Origin

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data.dtype)

    def __array__(self, *arguments: Any, **settings: Any) -> NoReturn:
        raise DataDependentError(f"it follows from the data-dependent shape of {self.origin.name}")


@dataclass(frozen=True, eq=False)
class Padded(Bounded):
    """The real elements come first along each axis. The rest may hold anything."""

    counts: Counts


@dataclass(frozen=True, eq=False)
class Sizes(Bounded):
    """Integers that come from a padded tensor's shape. Each lies between its `low` and `high`."""

    low: np.ndarray
    high: np.ndarray


def padded(data: Tensor, counts: Counts, origin: Origin) -> Value:
    return Padded(data, origin, tuple(counts)) if any(n is not None for n in counts) else data


def plain(x: Value) -> Value:
    return x.data if isinstance(x, Bounded) else x


def counts_of(x: Value) -> list[Tensor | None]:
    return list(x.counts) if isinstance(x, Padded) else [None] * x.ndim


def lengths_of(x: Value) -> list[Tensor]:
    """The true shape."""
    return [size if n is None else n for size, n in zip(x.shape, counts_of(x), strict=True)]


def is_real(x: Value) -> Tensor:
    """A mask that broadcasts to `x`."""
    masks = [
        along(jnp.arange(x.shape[axis]) < count, axis, x.ndim)
        for axis, count in enumerate(counts_of(x))
        if count is not None
    ]
    return functools.reduce(jnp.logical_and, masks) if masks else np.array(True)


def filled(x: Value, filler: Any) -> Value:
    """An ordinary tensor, with `filler` for the padding."""
    if not isinstance(x, Padded):
        return plain(x)
    return jnp.where(is_real(x), x.data, jnp.asarray(filler, x.dtype))


def places_of(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The flat indices of the true elements, followed by zeros, and how many those are."""
    mask = jnp.ravel(mask)
    slots = jnp.where(mask, jnp.cumsum(mask) - 1, mask.size)
    return jnp.zeros(mask.size, int).at[slots].set(jnp.arange(mask.size), mode="drop"), mask.sum()


def whole(node: Node, values: Sequence[Value]) -> list[Value]:
    """`values` as ordinary ones, for a node that can pass on no padding."""
    for value in values:
        if isinstance(value, Padded):
            value.origin.refuse(node)
    return [plain(value) for value in values]
