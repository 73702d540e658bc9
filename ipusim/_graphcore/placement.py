"""Plain data that says where a tensor lives and which replicas share it."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ipusim._graphcore.errors import BadType, popart_exception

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
    loadTileSet: TileSet
    storageTileSet: TileSet
    replicatedTensorSharding: ReplicatedTensorSharding
    shardingDomain: CommGroup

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
        # The SDK's keywords end in an underscore.
        self._fill(defaults, values, {name.rstrip("_"): x for name, x in named.items()})

    def verify(self) -> None:
        domain = self.sharedVariableDomain
        is_sized = domain.type in (CommGroupType.Consecutive, CommGroupType.Orthogonal)
        if is_sized and domain.replicaGroupSize < 1:
            raise popart_exception(f"A {domain.type.name} group needs a size of 1 or more.")

    def isUsingCommGroup(self) -> bool:
        return True

    def getCommGroupType(self) -> CommGroupType:
        return self.sharedVariableDomain.type

    def getGroupSize(self) -> int:
        return self.sharedVariableDomain.replicaGroupSize

    def getSharedVariableDomain(self) -> CommGroup:
        return self.sharedVariableDomain

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self.retrievalMode

    def getRealGroupSize(self, replicaCount: int) -> int:
        self.verify()
        domain = self.sharedVariableDomain
        sizes = {CommGroupType.All: replicaCount, CommGroupType.Ungrouped: 1}
        return sizes.get(domain.type, domain.replicaGroupSize)

    def getGroupCount(self, replicaCount: int) -> int:
        return replicaCount // self.getRealGroupSize(replicaCount)

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        returns_all = self.retrievalMode is VariableRetrievalMode.AllReplicas
        return replicaCount if returns_all else self.getGroupCount(replicaCount)

    def getGroupRepresentative(self, group: int) -> int:
        """The first replica of a group."""
        steps = {CommGroupType.All: 0, CommGroupType.Consecutive: self.getGroupSize()}
        return group * steps.get(self.getCommGroupType(), 1)

    def groups(self, replicaCount: int) -> list[list[int]]:
        count, size = self.getGroupCount(replicaCount), self.getRealGroupSize(replicaCount)
        stride = count if self.getCommGroupType() is CommGroupType.Orthogonal else 1
        firsts = map(self.getGroupRepresentative, range(count))
        return [list(range(first, first + size * stride, stride)) for first in firsts]

    def shapeOnHost(self, shape: Sequence[int], replicaCount: int) -> list[int]:
        count = self.getGroupCount(replicaCount)
        return [count, *shape] if count > 1 else list(shape)

    def shapeOnReplica(self, shape: Sequence[int], replicaCount: int, name: str = "") -> list[int]:
        if (count := self.getGroupCount(replicaCount)) == 1:
            return list(shape)
        if list(shape[:1]) != [count]:
            raise popart_exception(
                f"The weight {name!r} has {count} groups of replicas, so its array needs that "
                f"many rows, and not the shape {list(shape)}."
            )
        return list(shape[1:])
