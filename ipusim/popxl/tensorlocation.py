"""Plain data that says where a tensor lives."""

import enum
from dataclasses import dataclass

from ipusim._graphcore.placement import ReplicatedTensorSharding, TensorStorage, TileSet

__all__ = [
    "ExecutionContext",
    "ReplicatedTensorSharding",
    "TensorLocation",
    "TensorStorage",
    "TileSet",
]


class ExecutionContext(enum.Enum):
    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3
    OptimizerFromHostFragment = 4
    Subgraph = 5


@dataclass
class TensorLocation:
    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off

    def isRemote(self) -> bool:
        return self.storage is TensorStorage.OffChip

    def isSharded(self) -> bool:
        return self.replicated_tensor_sharding is ReplicatedTensorSharding.On
