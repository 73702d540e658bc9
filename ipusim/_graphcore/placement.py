"""Plain data that says where a tensor lives and which replicas share it."""

import enum
from dataclasses import dataclass
from typing import Any

from ipusim._graphcore.errors import BadType

TensorStorage = enum.Enum("TensorStorage", "OnChip OffChip", start=0)
TileSet = enum.Enum("TileSet", "Compute IO Undefined", start=0)
ReplicatedTensorSharding = enum.Enum("ReplicatedTensorSharding", "Off On", start=0)
CommGroupType = enum.Enum("CommGroupType", "All Consecutive Orthogonal Ungrouped", start=0)
ReplicatedStreamMode = enum.Enum("ReplicatedStreamMode", "Replicate Broadcast", start=0)
ExchangeStrategy = enum.Enum(
    "ExchangeStrategy", "JustInTime OverlapInnerLoop OverlapLoops OverlapStep", start=0
)
VariableRetrievalMode = enum.Enum(
    "VariableRetrievalMode", "OnePerGroup AllReduceReplicas AllReplicas", start=0
)


@dataclass
class CommGroup:
    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


class _ByType:
    """Takes any of its fields in order, telling them apart by their types."""

    def _fill(self, defaults: dict[str, Any], values: Any, named: dict[str, Any]) -> None:
        free = [name for name in defaults if name not in named]
        for value in values:
            name = next((each for each in free if type(defaults[each]) is type(value)), None)
            if name is None:
                raise BadType(f"{type(self).__name__} has no use for {value!r}.")
            free.remove(name)
            named[name] = value
        if unknown := named.keys() - defaults.keys():
            raise BadType(f"{type(self).__name__} has no field {min(unknown)!r}.")
        vars(self).update(defaults | named)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, vars(self).values()))})"


class TensorLocation(_ByType):
    storage: TensorStorage
    replicatedTensorSharding: ReplicatedTensorSharding

    def __init__(self, *values: Any, **named: Any) -> None:
        defaults = {
            "storage": TensorStorage.OnChip,
            "loadTileSet": TileSet.Compute,
            "storageTileSet": TileSet.Compute,
            "replicatedTensorSharding": ReplicatedTensorSharding.Off,
            "shardingDomain": CommGroup(),
        }
        self._fill(defaults, values, named)


@dataclass(slots=True)
class TensorLocationSettings:
    location: Any = None
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __post_init__(self) -> None:
        if not isinstance(self.location, TensorLocation):
            self.location = TensorLocation(self.location or TensorStorage.OnChip)


class InputSettings(_ByType):
    """How an input is streamed: a `TileSet`, an `ExchangeStrategy`, a `ReplicatedStreamMode`."""

    def __init__(self, *values: Any, **named: Any) -> None:
        defaults = {
            "tileSet": TileSet.Compute,
            "exchangeStrategy": ExchangeStrategy.JustInTime,
            "replicatedStreamMode": ReplicatedStreamMode.Replicate,
        }
        self._fill(defaults, values, named)
        self._values = {name: vars(self).pop(name) for name in defaults}

    def tileSet(self) -> TileSet:
        return self._values["tileSet"]

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._values["exchangeStrategy"]

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._values["replicatedStreamMode"]


class VariableSettings(_ByType):
    """Which replicas share a weight. With several groups, its array has a row for each."""

    sharedVariableDomain: CommGroup
    retrievalMode: VariableRetrievalMode

    def __init__(self, *values: Any, **named: Any) -> None:
        defaults = {
            "sharedVariableDomain": CommGroup(),
            "retrievalMode": VariableRetrievalMode.OnePerGroup,
        }
        self._fill(defaults, values, named)

    def getSharedVariableDomain(self) -> CommGroup:
        return self.sharedVariableDomain

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self.retrievalMode

    def getRealGroupSize(self, replicaCount: int) -> int:
        domain = self.sharedVariableDomain
        sizes = {CommGroupType.All: replicaCount, CommGroupType.Ungrouped: 1}
        return sizes.get(domain.type, domain.replicaGroupSize)

    def getGroupCount(self, replicaCount: int) -> int:
        return replicaCount // self.getRealGroupSize(replicaCount)

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        returns_all = self.retrievalMode is VariableRetrievalMode.AllReplicas
        return replicaCount if returns_all else self.getGroupCount(replicaCount)
