"""The names of `popart._internal.ir` that PopXL programs use."""

import abc
import enum

__all__ = ["Op", "TensorType"]

TensorType = enum.Enum("TensorType", "ActGrad Const Stream Variable", start=0)


class Op(abc.ABC):
    """An op of a PopXL graph, as hooks and `graph._pb_graph.getOps()` give it."""

    id: int

    @abc.abstractmethod
    def opType(self) -> str: ...
