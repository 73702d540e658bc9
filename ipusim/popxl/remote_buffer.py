"""Buffers in streaming memory."""

import math
from collections.abc import Iterable

from ipusim._graphcore.errors import BadValue
from ipusim.ir.ports import Buffer
from ipusim.popxl import dtypes
from ipusim.popxl._tensor import Tensor, TensorSpec
from ipusim.popxl.context import get_ir

__all__ = ["RemoteBuffer", "remote_buffer"]


class RemoteBuffer:
    """`entries` slots on each replica, which keep their contents between runs."""

    def __init__(
        self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int
    ) -> None:
        self._ir = get_ir()
        self._slot = TensorSpec(tensor_shape, tensor_dtype)
        self.entries = entries
        self.meta_shape: tuple[int, ...] = ()  # the full shape, if a slot holds a shard
        self._shard_over: int | None = None
        self._ir._remote_buffers.append(self)
        self._id = len(self._ir._remote_buffers)

    @property
    def remote_buffer_id(self) -> int:
        return self._id

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self._slot.shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        return self._slot.dtype

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, entries: int) -> None:
        if entries < 1:
            raise BadValue(f"A remote buffer has 1 or more entries, not {entries}.")
        self._entries = int(entries)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        self._slot, self.entries = TensorSpec(tensor_shape, tensor_dtype), entries

    def validate_tensor_matches_buffer(self, t: Tensor | TensorSpec, num_shards: int = 1) -> None:
        """Raise a `ValueError` unless a slot holds `t`, or one of its `num_shards` shards."""
        if num_shards == 1:
            fits = t.shape == self.tensor_shape
        else:
            fits = -(-math.prod(t.shape) // num_shards) == math.prod(self.tensor_shape)
        if not fits or t.dtype is not self.tensor_dtype:
            shards = f", in {num_shards} shards," if num_shards > 1 else ""
            raise BadValue(
                f"A tensor of shape {t.shape} and dtype {t.dtype}{shards} does not match {self}."
            )

    def _buffer(self) -> Buffer:
        name = f"remote_buffer({self._id})"
        return Buffer(name, self.tensor_shape, self.tensor_dtype._device, self.entries, "remote")

    def __repr__(self) -> str:
        return f"RemoteBuffer[{self._id}: {self.entries} x {self.tensor_dtype} {self.tensor_shape}]"


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
