"""Plain data that says where a tensor lives and which replicas share it."""

import enum
from dataclasses import dataclass

TensorStorage = enum.Enum("TensorStorage", "OnChip OffChip", start=0)
TileSet = enum.Enum("TileSet", "Compute IO Undefined", start=0)
ReplicatedTensorSharding = enum.Enum("ReplicatedTensorSharding", "Off On", start=0)
CommGroupType = enum.Enum("CommGroupType", "All Consecutive Orthogonal Ungrouped", start=0)


@dataclass
class CommGroup:
    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0
