"""How an op says where it can be cut, and how a shard's value relates to the whole tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from ipusim.ir.errors import GraphError, suggest

_REDUCTIONS = ("add", "mean", "mul", "max", "min", "and", "or")


@dataclass(frozen=True)
class Reduce:
    """The tensor is the reduction of the shards' values, each multiplied by `scale`."""

    op: str = "add"
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.op == "sum":
            object.__setattr__(self, "op", "add")
        if self.op not in _REDUCTIONS:
            raise GraphError(f"Unknown reduction {self.op!r}. {suggest(self.op, _REDUCTIONS)}")


SUM = Reduce()


class Axis(NamedTuple):
    """One index of an op, as in an einsum: where it lies in each operand and in the results.

    None marks an operand that lacks it. A `Reduce` marks a tensor made of partial results.
    """

    inputs: tuple[int | Reduce | None, ...]
    output: int | Reduce


def other_axes(rank: int, *taken: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]
