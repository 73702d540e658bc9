"""Arrays with a tile axis: cutting a tensor into its layout's blocks, and spreading them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ipusim.lowering.tiles.mapping import Ints, Layout, ceil_div
from ipusim.lowering.xla.compat import fence
from ipusim.lowering.xla.devices import TILE_AXIS

# With less work than this, in elements, sending it between devices takes longer than doing it.
_MIN_SHARED_WORK = 1 << 19
_MOST_UNROLLED = 32  # partials, which one kernel then reads in a single pass

# A tile axis: where it is in each operand (None if all tiles get the same), and in the result.
TileAxis = tuple[Sequence[int | None], int]


@dataclass(frozen=True)
class Devices:
    """The JAX devices that share out the tiles. With no mesh, arrays stay where they are."""

    mesh: Mesh | None = None

    @property
    def count(self) -> int:
        return self.mesh.shape[TILE_AXIS] if self.mesh else 1

    def written(self, x: Array) -> Array:
        """`x`, in memory. XLA would do its work again inside each rearrangement that reads it."""
        return x if self.mesh or x.size < 2**12 else fence([x])[0]

    def would_share(self, work: int, tiles: int) -> bool:
        return work >= _MIN_SHARED_WORK and tiles >= self.count > 1

    def sharded(self, x: Array, axes: Iterable[int]) -> Array:
        """`x`, cut over the devices along the first of these axes that they divide."""
        axis = next((a for a in axes if np.shape(x)[a] % self.count == 0), None)
        if self.mesh is None or axis is None or not np.size(x):
            return x
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, _along(axis)))

    def on_tiles(
        self,
        function: Callable[..., Array],
        operands: Sequence[Array],
        choices: Sequence[TileAxis],
        work: int,
    ) -> Array:
        """`function(*operands)`, with each device taking a run of the longest tile axis.

        The sharding is spelled out, since XLA's own propagation copes badly with padded blocks.
        """

        def length(choice: TileAxis) -> int:
            return next(
                x.shape[a] for x, a in zip(operands, choice[0], strict=True) if a is not None
            )

        axes, result_axis = longest = max(choices, key=length)
        tiles = length(longest)
        if not self.would_share(work, tiles):
            return function(*operands)
        padded = ceil_div(tiles, self.count) * self.count
        pairs = zip(operands, axes, strict=True)
        shared = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=tuple(map(_along, axes)),
            out_specs=_along(result_axis),
            check_vma=False,
        )
        result = shared(*(x if axis is None else pad_axis(x, axis, padded) for x, axis in pairs))
        return lax.slice_in_dim(result, 0, tiles, axis=result_axis)


def _along(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, TILE_AXIS)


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


def fold(combine: Callable[[Array, Array], Array], partials: Array, axis: int) -> Array:
    """Combine partials first to last. XLA's reduce picks its own order, and is slow here."""

    def entry(index: Any) -> Array:
        return lax.dynamic_index_in_dim(partials, index, axis, keepdims=False)

    if partials.shape[axis] <= _MOST_UNROLLED:
        return functools.reduce(combine, jnp.unstack(partials, axis=axis))
    return lax.fori_loop(1, partials.shape[axis], lambda i, x: combine(x, entry(i)), entry(0))
