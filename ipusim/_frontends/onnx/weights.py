"""A model's weights, kept apart from its graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_ALIGNMENT = 64


@dataclass(frozen=True)
class Weight:
    """A tensor whose value is read, or computed from other weights, only when it is needed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @staticmethod
    def of(array: np.ndarray) -> "Weight":
        return Weight(array.shape, array.dtype, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Scalars and short index vectors are part of the program; the rest are its arguments."""
        return self.size <= (64 if self.dtype in (np.int64, np.int32, np.bool_) else 1)

    def transposed(self, order: tuple[int, ...]) -> "Weight":
        shape = tuple(self.shape[axis] for axis in order)
        return Weight(shape, self.dtype, lambda: self.read().transpose(order))


def aligned_bytes(count: int) -> np.ndarray:
    """An empty buffer that XLA's CPU backend can adopt without a copy."""
    buffer = np.empty(count + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + count]


def aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
