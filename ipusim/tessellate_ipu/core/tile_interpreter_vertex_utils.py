"""Sharing a vector out among a tile's workers."""

import numpy as np
from numpy.typing import DTypeLike

from ipusim.ir.errors import Error


def make_num_elements_per_worker(N: int, num_workers: int) -> np.ndarray:
    """Counts that add up to `N` and differ by at most one, the larger first."""
    return (N // num_workers + (np.arange(num_workers) < N % num_workers)).astype(np.int32)


def make_ipu_vector1d_worker_offsets(
    size: int,
    vector_size: int = 2,
    num_workers: int = 6,
    wdtype: DTypeLike = np.uint16,
    grain_size: int | None = None,
) -> np.ndarray:
    """Where each worker starts, and then where the last one ends, counted in vectors."""
    grain = grain_size or vector_size
    if size % grain or grain % vector_size:
        raise Error(f"{size} elements do not fill grains of {grain} in vectors of {vector_size}.")
    share = -(-size // (grain * num_workers)) * grain
    return (np.minimum(np.arange(num_workers + 1) * share, size) // vector_size).astype(wdtype)


def make_ipu_vector1d_worker_offsets_and_sizes(
    size: int,
    vector_size: int = 2,
    num_workers: int = 6,
    wdtype: DTypeLike = np.uint16,
    allow_overlap: bool = False,
    grain_size: int | None = None,
) -> np.ndarray:
    """A start and a length for each worker, in vectors.

    With `allow_overlap`, a last grain that is not full starts early instead.
    """
    grain = grain_size or vector_size
    padded = -(-size // grain) * grain
    if padded != size and (not allow_overlap or size < grain or size % vector_size):
        raise Error(f"{size} elements do not fill grains of {grain} in vectors of {vector_size}.")
    bounds = make_ipu_vector1d_worker_offsets(padded, vector_size, num_workers, np.int64, grain)
    lengths = np.diff(bounds)
    starts = np.minimum(bounds[:-1], size // vector_size - lengths)
    # The first idle worker points at the end of full grains, and the others at the beginning.
    is_placed = np.arange(num_workers) < np.count_nonzero(lengths) + (padded == size)
    return np.stack([starts * is_placed, lengths], axis=1).astype(wdtype)
