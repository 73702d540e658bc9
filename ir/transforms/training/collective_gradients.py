"""Gradients of collectives. Each is that of the sum of all replicas' losses, as in JAX."""

from collections.abc import Callable
from typing import Any

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Tensor, constant
from ipusim.ir.ops.exchange import (
    AllGather,
    AllReduce,
    AllToAll,
    GroupReduction,
    Permute,
    ReduceScatter,
)


def _through_reduction(e: Emitter, op: GroupReduction, x: Tensor, total: Tensor) -> Tensor:
    """The gradient of `x`, from that of the whole reduced tensor."""
    groups, combine = op.groups, op.op

    def reduced(value: Tensor, how: str = "add") -> Tensor:
        return e.op("all_reduce", value, groups=groups, op=how)

    def number(value: int) -> Tensor:
        return constant(value, x.dtype)

    if combine == "add":
        return total
    if combine == "mean":
        return e.op("div", total, number(len(groups[0])))
    if combine == "square_add":
        return e.op("mul", total, e.op("mul", x, number(2)))
    if combine == "mul":  # the product of the others, without dividing by a zero
        is_zero = e.op("eq", x, number(0))
        zero, safe = e.cast(is_zero, x.dtype), e.op("select", is_zero, x, number(1))
        others = e.op("div", reduced(safe, "mul"), safe)
        no_other_zero = e.op("eq", reduced(zero), zero)
        return e.op("select", no_other_zero, number(0), e.op("mul", total, others))
    wins = e.cast(e.op("eq", x, reduced(x, combine)), x.dtype)
    return e.op("mul", total, e.op("div", wins, reduced(wins)))


def _all_reduce(e: Emitter, op: AllReduce, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    return _through_reduction(e, op, x, e.op("all_reduce", dy, groups=op.groups))


def _reduce_scatter(e: Emitter, op: ReduceScatter, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    parts = e.op("all_gather", dy, groups=op.groups)
    flat = e.slice_axis(e.reshape(parts, (parts.size,)), 0, 0, x.size)
    return _through_reduction(e, op, x, e.reshape(flat, x.shape))


def _all_gather(e: Emitter, op: AllGather, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    return e.reshape(e.op("reduce_scatter", dy, groups=op.groups), x.shape)


def _all_to_all(e: Emitter, op: AllToAll, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    return e.op("all_to_all", dy, groups=op.groups)


def _permute(e: Emitter, op: Permute, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    return e.op("permute", dy, pairs=tuple(pair[::-1] for pair in op.pairs))


# From an operand, its result and the result's gradient, to the operand's gradient.
COLLECTIVE_GRADIENTS: dict[str, Callable[[Emitter, Any, Tensor, Tensor, Tensor], Tensor]] = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "permute": _permute,
}
