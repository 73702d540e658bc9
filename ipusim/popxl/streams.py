"""Streams between the host and the device."""

from collections.abc import Iterable
from typing import Self

from ipusim._graphcore.errors import Unsupported
from ipusim._graphcore.internals import TensorType
from ipusim.ir.ports import Buffer
from ipusim.popxl import dtypes
from ipusim.popxl._tensor import Tensor, TensorSpec
from ipusim.popxl.context import get_main_graph

__all__ = ["DeviceToHostStream", "HostToDeviceStream", "d2h_stream", "h2d_stream"]


class Stream:
    _stream_tensor: Tensor

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise Unsupported("A stream cannot be constructed. Use popxl.h2d_stream or d2h_stream.")

    @classmethod
    def _create(cls, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> Self:
        self = object.__new__(cls)
        self._stream_tensor = Tensor._create(get_main_graph(), TensorSpec(shape, dtype), name)
        self._stream_tensor._type = TensorType.Stream
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one transfer on one replica."""
        return self._stream_tensor.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self._stream_tensor.dtype

    @property
    def spec(self) -> TensorSpec:
        return self._stream_tensor.spec

    @property
    def tensor_id(self) -> str:
        return self._stream_tensor.id

    def _buffer(self) -> Buffer:
        slots = self._stream_tensor.ir.num_host_transfers
        return Buffer(self.tensor_id, self.shape, self.dtype._device, slots)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.dtype} {self.shape}]"


class HostToDeviceStream(Stream):
    """What `ops.host_load` reads."""


class DeviceToHostStream(Stream):
    """What `ops.host_store` writes."""


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> HostToDeviceStream:
    return HostToDeviceStream._create(shape, dtype, name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    return DeviceToHostStream._create(shape, dtype, name or "d2h_stream")
