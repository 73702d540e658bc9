"""Arrays with a tile axis: cutting a tensor into its layout's blocks, and spreading them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ipusim.lowering.tiles.mapping import Ints, Layout

# Below this, sending an array between devices takes longer than any work on it.
_MIN_SHARDED_ELEMENTS = 1 << 12


@dataclass(frozen=True)
class Devices:
    """The JAX devices that share out the tiles. With none, arrays stay where they are."""

    devices: tuple[Any, ...] = ()

    def would_shard(self, elements: int, tiles: int) -> bool:
        return elements >= _MIN_SHARDED_ELEMENTS and tiles >= len(self.devices) > 1

    def shard(self, x: Array, tile_axes: Sequence[int] = (0,)) -> Array:
        """Give each device a run of tiles, along the longest of the axes that count them."""
        axis = max(tile_axes, key=x.shape.__getitem__)
        if not self.would_shard(x.size, x.shape[axis]):
            return x
        mesh = Mesh(np.array(self.devices), ("tiles",))
        spec = PartitionSpec(*[None] * axis, "tiles")
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def to_blocks(x: Array, layout: Layout) -> Array:
    """One row for each block of the layout. Short blocks are padded; see `filled`."""
    for shape, permutation in reversed(layout.transposes):
        x = x.reshape([shape[axis] for axis in permutation]).transpose(np.argsort(permutation))
    x = x.reshape(layout.shape)
    for axis in reversed(range(len(layout.shape))):
        x = _cut(x, axis, layout.bounds(axis))
    return _blocks_first(x).reshape(layout.blocks, -1)


def filled(layout: Layout) -> Any:
    """Which entries of `to_blocks` hold an element and not padding."""
    mask = np.ones((), dtype=bool)
    for axis in range(len(layout.shape)):
        sizes = np.diff(layout.bounds(axis))
        mask = np.logical_and.outer(mask, np.arange(sizes.max()) < sizes[:, None])
    return _blocks_first(mask).reshape(layout.blocks, -1)


def _blocks_first(x: Any) -> Any:
    return x.transpose(*range(0, x.ndim, 2), *range(1, x.ndim, 2))


def _cut(x: Array, axis: int, edges: Ints) -> Array:
    """Replace an axis by two: the part, and the place within it."""
    parts, longest = len(edges) - 1, int(np.diff(edges).max())
    if np.array_equal(edges[:-1], np.arange(parts) * longest):
        return split_axis(x, axis, (parts, longest))
    padded = pad_axis(x, axis, int(edges[-2]) + longest)
    window = jax.vmap(lambda at: lax.dynamic_slice_in_dim(padded, at, longest, axis), 0, axis)
    return window(edges[:-1].astype(np.uint32))


def pad_axis(x: Array, axis: int, size: int, value: Any = 0) -> Array:
    padding = [(0, max(0, size - x.shape[axis]) * (axis == a), 0) for a in range(x.ndim)]
    return lax.pad(x, jnp.asarray(value, x.dtype), padding) if size > x.shape[axis] else x


def split_axis(x: Array, axis: int, sizes: Sequence[int], value: Any = 0) -> Array:
    """Replace an axis by several, padding its end to fill them."""
    padded = pad_axis(x, axis, math.prod(sizes), value)
    return padded.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def join_axes(x: Array, axis: int, count: int, size: int) -> Array:
    """Undo `split_axis`."""
    joined = x.reshape(*x.shape[:axis], -1, *x.shape[axis + count :])
    return lax.slice_in_dim(joined, 0, size, axis=axis)
