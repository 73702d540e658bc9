"""The candidate splits that the planners search, as arrays."""

import functools
from collections.abc import Sequence

import numpy as np

from ipusim.lowering.tiles.mapping import Ints, ceil_div

# Splits closer than this give much the same plan, and trying them all only slows the search.
_SPACING = 1.04


@functools.lru_cache(maxsize=4096)
def useful_splits(size: int, most: int, spacing: float = _SPACING) -> Ints:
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


def combinations(options: Sequence[Ints], most: int) -> list[Ints]:
    """Every choice of one split an axis whose product is at most `most`: one array an axis."""
    chosen: list[Ints] = []
    product = np.ones(1, dtype=np.int64)
    for splits in options:
        kept, added = np.nonzero(np.multiply.outer(product, splits) <= most)
        chosen = [axis[kept] for axis in chosen] + [splits[added]]
        product = product[kept] * splits[added]
    return chosen


def fill_tiles(size: int, room: Ints) -> Ints:
    """The fewest parts that give the smallest part possible when at most `room` are allowed."""
    size = max(1, size)
    return ceil_div(size, ceil_div(size, room))
