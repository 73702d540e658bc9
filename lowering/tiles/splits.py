"""The candidate splits that the planners search, as arrays."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ipusim.lowering.tiles.mapping import Ints, Layout, Shape, ceil_div
from ipusim.lowering.tiles.targets import Target

# Splits closer than the first of these give much the same plan, and only slow the search.
_SPACINGS = (1.04, 1.15, 1.4, 2.0)


@functools.lru_cache(maxsize=4096)
def useful_splits(size: int, most: int, spacing: float) -> Ints:
    """Ascending numbers of parts, up to `most`, each the fewest that give its part size."""
    size = max(1, size)
    parts = np.arange(1, min(size, most) + 1, dtype=np.int64)
    parts = np.unique(ceil_div(size, ceil_div(size, parts)))
    if spacing == 1:
        return parts
    # Of each band of near neighbours, keep the one that wastes least on a ragged last part.
    band = np.floor(np.log(parts) / np.log(spacing))
    by_waste = np.lexsort((parts * ceil_div(size, parts), band))
    return parts[by_waste[np.unique(band[by_waste], return_index=True)[1]]]


def combinations(sizes: Sequence[int], most: int, spacing: float) -> list[Ints]:
    """Every choice of one split an axis whose product is at most `most`: one array an axis."""
    chosen: list[Ints] = []
    product = np.ones(1, dtype=np.int64)
    for size in sizes:
        splits = useful_splits(size, most, spacing)
        kept, added = np.nonzero(np.multiply.outer(product, splits) <= most)
        chosen = [axis[kept] for axis in chosen] + [splits[added]]
        product = product[kept] * splits[added]
    return chosen


def candidate_splits(sizes: Sequence[int], tiles: int, limit: int) -> list[Ints]:
    """The most finely spaced `combinations` of which there are no more than `limit`."""
    for spacing in _SPACINGS:
        splits = combinations(sizes, tiles, spacing)
        if len(splits[0]) <= limit:
            break
    return splits


def spread(
    shape: Shape, splits: Shape, grains: Shape, copies: int, itemsize: int, target: Target
) -> Layout:
    """A grid whose blocks are each shared out among the `copies` tiles that use them."""
    room = [max(1, ceil_div(size, grain)) for size, grain in zip(shape, grains, strict=True)]
    finer = [min(split, most) for split, most in zip(splits, room, strict=True)]
    options = [(finer, copies)]
    for axis in range(len(shape)):
        # Cutting one axis as far as it goes can leave tiles idle, so try a few shallower cuts too.
        options = [
            ([*grid[:axis], min(grid[axis] * cut, room[axis]), *grid[axis + 1 :]], left // cut)
            for grid, left in options
            for most in [min(left, ceil_div(room[axis], grid[axis]))]
            for cut in {most, ceil_div(most, 2), ceil_div(most, 3), ceil_div(most, 4), 1}
        ]
    best = min((math.prod(map(ceil_div, room, grid)), grid[::-1]) for grid, _ in options)[1][::-1]
    return Layout(shape, tuple(best), grains, itemsize, target.tiles)
