"""Plain data that says where a tensor lives."""

from dataclasses import dataclass

from ipusim._graphcore.internals import ExecutionContext
from ipusim._graphcore.placement import ReplicatedTensorSharding, TensorStorage, TileSet

__all__ = [
    "ExecutionContext",
    "ReplicatedTensorSharding",
    "TensorLocation",
    "TensorStorage",
    "TileSet",
]


@dataclass
class TensorLocation:
    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off

    def isRemote(self) -> bool:
        return self.storage is TensorStorage.OffChip

    def isSharded(self) -> bool:
        return self.replicated_tensor_sharding is ReplicatedTensorSharding.On
