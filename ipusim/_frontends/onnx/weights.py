"""A model's weights, kept apart from its graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ipusim._operators.values import narrow
from ipusim.lowering.xla.host_passes.constants import Layout

_ALIGNMENT = 64


@dataclass
class Weight:
    """A tensor whose value is read only when it is needed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    _on_device: dict[Any, jax.Array] = field(default_factory=dict)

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

    def on_device(self, name: str, layout: Layout) -> jax.Array:
        """The programs for all signatures share it."""
        if layout not in self._on_device:
            original = self.read()
            host = aligned(layout.stored(narrow(original, f"Weight {name!r}")))
            array = self._on_device[layout] = jax.device_put(host, may_alias=True)
            if layout.winograd:  # which cannot be undone exactly, and the file may go away
                self.read = lambda: original
            elif array.dtype == self.dtype:
                # From now on the device's copy is the only one.
                self.read = lambda: layout.restored(np.asarray(array))
        return self._on_device[layout]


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
