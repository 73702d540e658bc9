"""The classes of PopART's own IR that show through PopXL."""

import abc
import enum

TensorType = enum.Enum("TensorType", "ActGrad Const Stream Variable", start=0)


class Op(abc.ABC):
    """An op of a PopXL graph, as hooks and `graph._pb_graph.getOps()` give it."""

    id: int

    @abc.abstractmethod
    def opType(self) -> str: ...
