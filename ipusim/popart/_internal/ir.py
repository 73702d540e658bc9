"""The names of `popart._internal.ir` that PopXL programs and popxl-addons use."""

import functools
from types import SimpleNamespace
from typing import Any

from ipusim._graphcore.internals import (
    BwdGraphInfo,
    ExecutionContext,
    ExpectedConnection,
    ExpectedConnectionType,
    Graph,
    GraphId,
    Op,
    Region,
    Tensor,
    TensorType,
    TopoCons,
)
from ipusim.popart._patterns import Patterns, PatternsLevel

__all__ = [
    "BwdGraphInfo",
    "ExecutionContext",
    "ExpectedConnection",
    "ExpectedConnectionType",
    "Graph",
    "GraphId",
    "Op",
    "Tensor",
    "TensorType",
    "TopoCons",
    "op",
    "patterns",
    "view",
]

# Classes whose name is not their op's type and then "Op".
_TYPES = {
    "BatchNormOp": "BatchNormalization",
    "GroupNormOp": "GroupNormalization",
    "NegateOp": "Neg",
    "SubtractOp": "Sub",
}


class _OfOneType(type):
    op_type: str

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Op) and x.opType() == cls.op_type


@functools.cache
def _op_class(name: str) -> type:
    return _OfOneType(name, (), {"op_type": _TYPES.get(name, name.removesuffix("Op"))})


class _OpClasses:
    """`op.MatMulOp` and the like, which serve `isinstance` alone."""

    def __getattr__(self, name: str) -> Any:
        if name in ("exchange", "collectives"):
            return self
        if not name.endswith("Op"):
            raise AttributeError(name)
        return _op_class(name)


op = _OpClasses()
patterns = SimpleNamespace(Patterns=Patterns, PatternsLevel=PatternsLevel)
view = SimpleNamespace(Region=Region)
