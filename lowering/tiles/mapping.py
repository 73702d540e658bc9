"""Where the elements of a tensor live: layouts over the tiles of one IPU."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ipusim.ir.axes import other_axes
from ipusim.lowering.tiles.targets import Target

Ints = NDArray[np.int64]
Shape = tuple[int, ...]

VECTOR_BYTES = 8
MIN_BYTES_PER_TILE = 128


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """Division that rounds up, of integers or of arrays of them."""
    return -(-numerator // denominator)


def stored_itemsize(dtype: DTypeLike) -> int:
    """Bytes of one element on an IPU, which has 32 bits for 64-bit numbers and for bfloat16."""
    dtype = np.dtype(dtype)
    if dtype == bfloat16:
        return 4
    return min(dtype.itemsize or 1, 8 if dtype.kind == "c" else 4)


def vector_width(itemsize: int) -> int:
    return max(1, VECTOR_BYTES // itemsize)


@dataclass(frozen=True)
class Layout:
    """A tensor cut into a grid of blocks, one block a tile.

    The storage is an array of `shape` whose axis i is cut into `splits[i]` parts of whole
    `grains[i]`. Blocks go to tiles in row-major order from tile `offset`, or to the tiles listed in
    `placement`. A layout speaks of flat element indices, so a reshape leaves it unchanged; the
    tensor's transposes since it was stored are kept in `transposes`, as (shape, permutation).

    A broadcast or slice has no storage of its own. Its layout says where a copy of it would go, and
    `view_of` counts the distinct elements that it shows.
    """

    shape: Shape
    splits: Shape
    grains: Shape
    itemsize: int
    tiles: int
    offset: int = 0
    placement: Shape = ()
    transposes: tuple[tuple[Shape, Shape], ...] = ()
    view_of: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def blocks(self) -> int:
        return math.prod(self.splits)

    @property
    def tiles_used(self) -> int:
        return min(self.blocks, self.tiles) if self.size else 0

    @property
    def elements_per_tile(self) -> Ints:
        """A read-only array with one entry a tile."""
        return _per_tile(self, 1)

    @property
    def bytes_per_tile(self) -> Ints:
        """A read-only array with one entry a tile."""
        return _per_tile(self, self.itemsize)

    @functools.cached_property
    def max_elements(self) -> int:
        return int(self.elements_per_tile.max())

    @property
    def max_bytes(self) -> int:
        return self.max_elements * self.itemsize

    def bounds(self, axis: int = 0) -> Ints:
        """Edges of the blocks along a storage axis, dealt out as evenly as whole grains allow."""
        size, parts, grain = self.shape[axis], self.splits[axis], self.grains[axis]
        in_grains = np.arange(parts + 1, dtype=np.int64) * ceil_div(size, grain) // parts
        return np.minimum(in_grains * grain, size)

    def block_tiles(self) -> Ints:
        """The tile of each block."""
        if self.placement:
            return np.array(self.placement, dtype=np.int64)
        return (np.arange(self.blocks, dtype=np.int64) + self.offset) % self.tiles

    def tile_of(self, flat_indices: ArrayLike) -> Ints:
        """The tile of each of these elements, numbered in the tensor's row-major order."""
        return self.locate(flat_indices)[0]

    def locate(self, flat_indices: ArrayLike) -> tuple[Ints, Ints]:
        """The tile of each of these elements, and its position within its block."""
        index = np.asarray(flat_indices, dtype=np.int64)
        for shape, permutation in reversed(self.transposes):
            index = _before_transpose(index, shape, permutation)
        block, position = np.zeros_like(index), np.zeros_like(index)
        blocks_inside, elements_inside = 1, np.ones_like(index)
        for axis in reversed(range(len(self.shape))):
            index, along = np.divmod(index, self.shape[axis])
            edges = self.bounds(axis)
            part = np.searchsorted(edges, along, side="right") - 1
            block += part * blocks_inside
            position += (along - edges[part]) * elements_inside
            blocks_inside *= self.splits[axis]
            elements_inside *= edges[part + 1] - edges[part]
        return self.block_tiles()[block], position

    def elements(self, block: int, limit: int) -> Ints:
        """Flat indices of the first elements of a block, in the order in which they are stored."""
        parts = np.unravel_index(block, self.splits)
        edges = [self.bounds(axis)[part : part + 2] for axis, part in enumerate(parts)]
        position = np.arange(min(limit, math.prod(int(end - begin) for begin, end in edges)))
        index = np.zeros_like(position)
        for axis, (begin, end) in reversed(list(enumerate(edges))):
            position, along = np.divmod(position, max(1, end - begin))
            index += (begin + along) * math.prod(self.shape[axis + 1 :])
        for shape, permutation in self.transposes:
            index = _before_transpose(index, *_inverse(shape, permutation))
        return index

    @functools.cached_property
    def minor_stride(self) -> int:
        """How far apart, in the tensor's row-major order, two neighbours in memory are."""
        pair = self.elements(self.blocks - 1, 2)
        return int(pair[1] - pair[0]) if len(pair) == 2 else 1

    def stored_in_order(self, shape: Sequence[int], order: Sequence[int]) -> "Layout":
        """This storage, holding a tensor of `shape` with its axes in `order`, outermost first."""
        return self.transposed(*_inverse(tuple(shape), tuple(order)))

    def stored(self) -> "Layout":
        """The layout of a copy of this tensor, which is no view."""
        return dataclasses.replace(self, view_of=0) if self.view_of else self

    def transposed(self, shape: Sequence[int], permutation: Sequence[int]) -> "Layout":
        """The same storage, seen after a tensor of `shape` is transposed. Nothing moves."""
        shape, permutation = tuple(shape), tuple(permutation)
        earlier = self.transposes
        if earlier:
            last_shape, last = earlier[-1]
            if tuple(last_shape[axis] for axis in last) == shape:
                earlier, shape = earlier[:-1], last_shape
                permutation = tuple(last[axis] for axis in permutation)
        moved = [axis for axis in permutation if shape[axis] != 1]
        step = () if moved == sorted(moved) else ((shape, permutation),)
        return dataclasses.replace(self, transposes=earlier + step)

    def with_itemsize(self, itemsize: int) -> "Layout":
        """The layout of a tensor of another type whose elements sit beside these."""
        return self if itemsize == self.itemsize else dataclasses.replace(self, itemsize=itemsize)

    def rotated(self, offset: int) -> "Layout":
        """The same blocks, starting at another tile, so that small tensors do not pile up."""
        return dataclasses.replace(self, offset=offset % self.tiles)


def linear_layout(
    shape: Sequence[int],
    dtype: DTypeLike,
    target: Target,
    *,
    grain: int | None = None,
    min_elements: int | None = None,
) -> Layout:
    """PopLibs' default mapping: the flattened tensor in even runs of whole grains.

    By default a grain is one vector, and a tile takes at least 128 bytes.
    """
    size, itemsize = math.prod(shape), stored_itemsize(dtype)
    grain = grain or vector_width(itemsize)
    if min_elements is None:
        min_elements = ceil_div(MIN_BYTES_PER_TILE, itemsize)
    grains = max(1, ceil_div(size, grain))
    per_tile = ceil_div(grains, target.tiles)
    if min_elements:
        most_tiles = max(1, grains // ceil_div(min_elements, grain))
        per_tile = max(per_tile, ceil_div(grains, most_tiles))
    used = ceil_div(grains, per_tile)
    return Layout((size,), (used,), (grain,), itemsize, target.tiles)


def layout_like(
    shape: Shape, dtype: DTypeLike, source: Layout, source_shape: Shape, target: Target
) -> Layout:
    """A linear layout that keeps innermost the axis that is so in a tensor of the same rank."""
    layout = linear_layout(shape, dtype, target)
    for axis, size in enumerate(source_shape):
        if size > 1 and math.prod(source_shape[axis + 1 :]) == source.minor_stride:
            return layout.stored_in_order(shape, [*other_axes(len(shape), (axis,)), axis])
    return layout


def placed_layout(
    shape: Sequence[int], dtype: DTypeLike, tiles: Sequence[int], target: Target
) -> Layout:
    """Entry i of the leading axis on `tiles[i]`."""
    storage = (len(tiles), math.prod(shape[1:]))
    splits = (len(tiles), 1)
    return Layout(storage, splits, (1, 1), stored_itemsize(dtype), target.tiles, 0, tuple(tiles))


@functools.lru_cache(maxsize=4096)
def _per_tile(layout: Layout, itemsize: int) -> Ints:
    sizes = np.full(1, itemsize, dtype=np.int64)
    for axis in range(len(layout.shape)):
        sizes = np.multiply.outer(sizes, np.diff(layout.bounds(axis))).ravel()
    totals = np.zeros(layout.tiles, dtype=np.int64)
    np.add.at(totals, layout.block_tiles(), sizes)
    totals.flags.writeable = False
    return totals


def _before_transpose(index: Ints, shape: Shape, permutation: Shape) -> Ints:
    before = np.zeros_like(index)
    for axis in reversed(permutation):
        index, along = np.divmod(index, shape[axis])
        before += along * math.prod(shape[axis + 1 :])
    return before


def _inverse(shape: Shape, permutation: Shape) -> tuple[Shape, Shape]:
    """The transpose that undoes this one."""
    undo = sorted(range(len(permutation)), key=permutation.__getitem__)
    return tuple(shape[axis] for axis in permutation), tuple(undo)


def on_tiles(count: int, value: int, target: Target) -> Ints:
    """An array with one entry a tile: `value` on the first `count`, and zero on the rest."""
    values = np.zeros(target.tiles, dtype=np.int64)
    values[:count] = value
    return values
