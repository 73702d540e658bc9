"""The classes of PopART's own IR that show through PopXL."""

import abc
import enum
from typing import Any, NamedTuple

TensorType = enum.Enum("TensorType", "ActGrad Const Stream Variable", start=0)


class ExpectedConnectionType(enum.Enum):
    Fwd = "Fwd"  # the value of a forward tensor
    FwdGrad = "FwdGrad"  # its gradient


class ExecutionContext(enum.Enum):
    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3
    OptimizerFromHostFragment = 4
    Subgraph = 5


class Op(abc.ABC):
    """An op of a PopXL graph, as hooks and `graph._pb_graph.getOps()` give it."""

    id: int

    @abc.abstractmethod
    def opType(self) -> str: ...


class Tensor:
    """What `tensor._pb_tensor` gives."""


class Graph:
    """What `graph._pb_graph` gives."""


class TopoCons:
    """What `graph._pb_graph.topoCons()` gives."""


class GraphId(str):
    def str(self) -> Any:
        return f"{self}"


class Region(NamedTuple):
    """A part of a tensor. Only the whole and nothing are told apart."""

    is_empty: bool

    @classmethod
    def getFull(cls, shape: Any) -> "Region":
        return cls(False)

    @classmethod
    def getEmpty(cls, rank: int) -> "Region":
        return cls(True)

    def isEmpty(self) -> bool:
        return self.is_empty


class ExpectedConnection(NamedTuple):
    fwdId: str
    type: ExpectedConnectionType


class BwdGraphInfo(NamedTuple):
    bwdGraphId: GraphId
    expectedInputs: list[ExpectedConnection]
    expectedOutputs: list[ExpectedConnection]
