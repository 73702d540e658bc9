"""Checks of operands, which every op makes."""

from collections.abc import Sequence
from typing import Any

from ipusim._graphcore.errors import BadType, BadValue, popart_exception
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.context import get_current_graph
from ipusim.popxl.graph import Graph


def check_in_graph(graph: Graph, **tensors: Any) -> None:
    """Raise unless each value is a Tensor of `graph`."""
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            raise BadType(
                f"{name} must be a Tensor, not {type(t).__name__}. Wrap it in popxl.constant."
            )
        if t._graph is not graph:
            raise BadValue(
                f"{name}, {t}, is not in the current graph {graph.name} but in {t._graph.name}. "
                "A graph reads another's tensors only as its inputs."
            )


def check_tensor_ipu_and_tile_set(**tensors: Tensor) -> None:
    """Raise if the tensors, as far as their places are known, lie apart."""
    places = {t._place: (name, t) for name, t in tensors.items() if t._place}
    if len(places) > 1:
        found = "; ".join(
            f"{name}, {t}, is on IPU {place.ipu}, {place.tile_set} tile set"
            for place, (name, t) in places.items()
        )
        raise BadValue(
            f"Operands must be on the same IPU and tile set, but {found}. "
            "Move one with ops.ipu_copy or ops.io_tile_copy."
        )


def check_operands(op: str, operands: Sequence[Any]) -> None:
    named = {f"Operand {position} of {op}": x for position, x in enumerate(operands)}
    check_in_graph(get_current_graph(), **named)
    check_tensor_ipu_and_tile_set(**named)


def check_one_dtype(op: str, *operands: Tensor) -> None:
    check_operands(op, operands)
    if len({x.dtype for x in operands}) > 1:
        types = " and ".join(x.dtype.name for x in operands)
        raise popart_exception(f"{op} has operands of the incompatible types {types}. Cast one.")


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise BadValue(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
