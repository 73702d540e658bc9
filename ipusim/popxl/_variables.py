"""Variables, on the chip or in streaming memory."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ipusim._core import runs
from ipusim._graphcore.errors import BadValue
from ipusim._graphcore.internals import TensorType
from ipusim.popxl import dtypes
from ipusim.popxl._tensor import Shape, Tensor, TensorSpec, WithData
from ipusim.popxl.context import get_current_graph, get_ir, get_main_graph
from ipusim.popxl.remote_buffer import RemoteBuffer
from ipusim.popxl.replica_grouping import ReplicaGrouping
from ipusim.popxl.tensorlocation import ReplicatedTensorSharding, TensorLocation, TensorStorage
from ipusim.popxl.utils import to_numpy

_RETRIEVAL_MODES = ("one_per_group", "all_replicas")


class Variable(WithData):
    """A tensor that keeps its value between runs."""

    _type = TensorType.Variable
    _grouping: ReplicaGrouping | None
    _retrieval_mode: str
    _remote: tuple[RemoteBuffer, int] | None = None  # the slot that it is
    _shards = 1  # into how many the replicas of a group divide it
    _resident_shard: Tensor | None = None  # stands in for the slot while a device is attached

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._grouping or self.ir.replica_grouping()

    @property
    def retrieval_mode(self) -> str:
        return self._retrieval_mode

    @property
    def shape_on_replica(self) -> Shape:
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        """With several groups, it has a leading axis for them."""
        return self._data.shape

    @property
    def _on_chip(self) -> Tensor | None:
        """What ops read and write."""
        return self._resident_shard if self._remote else self

    def _keep_on_chip(self, name: str | None) -> Tensor:
        """A tensor that is loaded as the weights arrive, and stored as they leave."""
        assert self._remote
        buffer = self._remote[0]
        spec = TensorSpec(buffer.tensor_shape, self.dtype, buffer.meta_shape)
        self._resident_shard = Tensor._create(get_main_graph(), spec, name)
        return self._resident_shard

    @property
    def location_info(self) -> TensorLocation:
        return TensorLocation(
            TensorStorage.OffChip if self._remote else TensorStorage.OnChip,
            ReplicatedTensorSharding.On if self._shards > 1 else ReplicatedTensorSharding.Off,
        )


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A tensor of the main graph that keeps its value between runs.

    With several groups of replicas, `data` has a leading axis with a value for each. It is
    copied, unless it is a `np.memmap`, which then stays the variable's storage on the host.
    """
    array = _host_copy(data, dtype, downcast, log2_scale, nan_on_overflow)
    return _variable(array, name, replica_grouping, retrieval_mode)


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable that is a slot of a remote buffer. Ops reach it by loads and stores."""
    array = _host_copy(data, dtype, downcast, log2_scale, nan_on_overflow)
    return _variable(array, name, replica_grouping, retrieval_mode, (remote_buffer, offset))


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A remote variable of which each replica's slot holds a flat shard. The host sees it whole."""
    array = _host_copy(data, dtype, downcast, log2_scale, nan_on_overflow)
    if get_ir().replication_factor == 1:
        raise BadValue("A variable cannot be sharded over one replica. Set ir.replication_factor.")
    spec = _spec(array, replica_grouping)
    if tuple(remote_buffer.meta_shape) not in ((), spec.shape):
        raise BadValue(
            f"{remote_buffer} holds shards of the shape {remote_buffer.meta_shape}, "
            f"not of {spec.shape}."
        )
    shards = remote_buffer._shard_over or _shard_count(spec, remote_buffer, replica_grouping)
    tensor = _variable(array, name, replica_grouping, retrieval_mode, (remote_buffer, offset))
    tensor._shards, remote_buffer.meta_shape = shards, spec.shape
    return tensor


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A buffer for shards of tensors that have `shape` on the host."""
    size = (replica_grouping or get_ir().replica_grouping()).group_size
    shards = size if shard_over is None else shard_over
    if shards < 1 or size % shards:
        raise BadValue(f"shard_over must divide the group size {size}, which {shards} does not.")
    whole = _without_groups(tuple(shape), replica_grouping)
    buffer = RemoteBuffer((-(-math.prod(whole) // shards),), dtype, entries)
    buffer.meta_shape, buffer._shard_over = whole, shards
    return buffer


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """A variable for the host to read and write, and its shard on the chip for ops to update."""
    array = _host_copy(data, dtype, downcast, log2_scale, nan_on_overflow)
    dtype = dtypes.dtype.as_dtype(array)
    buffer = replica_sharded_buffer(array.shape, dtype, replica_grouping, shard_over)
    tensor = remote_replica_sharded_variable(
        array, buffer, 0, dtype, name, downcast, replica_grouping, retrieval_mode
    )
    return tensor, tensor._keep_on_chip(f"{name or 't'}_rts")


def _host_copy(data: Any, dtype: dtypes.dtype | None, downcast: bool, *float8: Any) -> np.ndarray:
    if runs.is_report_only() and hasattr(data, "ndim") and data.ndim and np.prod(data.shape):
        first = to_numpy(data[(slice(1),) * data.ndim], dtype, downcast, True, *float8)
        return np.broadcast_to(first, tuple(data.shape))
    return to_numpy(data, dtype, downcast, not isinstance(data, np.memmap), *float8)


def _variable(
    array: np.ndarray,
    name: str | None,
    grouping: ReplicaGrouping | None,
    retrieval_mode: str | None,
    remote: tuple[RemoteBuffer, int] | None = None,
) -> Variable:
    graph = get_current_graph()
    if graph is not graph.main_graph:
        raise BadValue(
            f"A variable belongs to the main graph, not to {graph.name}. Make it there, and "
            "pass it in through popxl.graph_input."
        )
    if retrieval_mode not in (None, *_RETRIEVAL_MODES):
        raise BadValue(f"retrieval_mode is one of {_RETRIEVAL_MODES}, not {retrieval_mode!r}.")
    tensor = Variable._create(graph, _spec(array, grouping), name)
    tensor._data, tensor._grouping, tensor._remote = array, grouping, remote
    tensor._retrieval_mode = retrieval_mode or "one_per_group"
    return tensor


def _spec(array: np.ndarray, grouping: ReplicaGrouping | None) -> TensorSpec:
    return TensorSpec(_without_groups(array.shape, grouping), dtypes.dtype.as_dtype(array))


def _without_groups(shape: Shape, grouping: ReplicaGrouping | None) -> Shape:
    if grouping is None or grouping.num_groups == 1:
        return shape
    if shape[:1] != (grouping.num_groups,):
        raise BadValue(
            f"The data needs a leading axis for the {grouping.num_groups} groups of {grouping}, "
            f"but has the shape {shape}."
        )
    return shape[1:]


def _shard_count(spec: TensorSpec, buffer: RemoteBuffer, grouping: ReplicaGrouping | None) -> int:
    """The most shards that fill the buffer's slots, or the whole group if no number does."""
    size = (grouping or get_ir().replica_grouping()).group_size
    whole, slot = math.prod(spec.shape), math.prod(buffer.tensor_shape)
    return max(
        (n for n in range(1, size + 1) if size % n == 0 and -(-whole // n) == slot), default=size
    )
