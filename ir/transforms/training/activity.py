"""Which tensors vary differentiably with which, also through calls, loops and branches.

A set of operands, or of a graph's inputs, is an integer here, with one bit for each.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from ipusim.ir.graph import Graph, Op, Tensor, is_differentiable
from ipusim.ir.ops.control import Call, Control, Loop

Mask = tuple[bool, ...]


def has_own_derivative(op: Op) -> bool:
    return isinstance(op, Call) and op.derivative is not None


def dependents(ops: Iterable[Op], sources: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that vary differentiably with `sources`."""
    active = {x for x in sources if is_differentiable(x.dtype)}
    for op in ops:
        if not active.isdisjoint(op.inputs):
            varying = _bits(x in active for x in op.inputs)
            active.update(
                y for y, flow in zip(op.outputs, _flows(op), strict=True) if flow & varying
            )
    return active


def reaching(op: Op, has: Sequence[bool]) -> Mask:
    """The operands to which the gradients of the results in `has` flow."""
    found = _union(_flows(op), _bits(has))
    return tuple(bool(found >> position & 1) for position in range(len(op.inputs)))


def varying_parameters(loop: Loop, operands: Sequence[bool]) -> Mask:
    """The inputs of a loop's body that vary on some trip, if these operands vary."""
    varying, flows = _bits(operands), loop.result_parts(_flows(loop)).carried
    carried = [bool(flow & varying) for flow in flows]
    return (*carried, *operands[len(carried) :])


def _flows(op: Op) -> list[int]:
    """For each result, the operands that it varies with. Each subgraph is read once."""
    if not isinstance(op, Control) or has_own_derivative(op):
        every = (
            0
            if op.kind == "stop_gradient"
            else _bits(is_differentiable(x.dtype) for x in op.inputs)
        )
        return [every if is_differentiable(y.dtype) else 0 for y in op.outputs]
    skipped = len(op.inputs) - len(op.arguments)
    by_body = zip(*map(_graph_flows, op.bodies), strict=True)
    flows = [functools.reduce(operator.or_, each) << skipped for each in by_body]
    if isinstance(op, Loop):
        # A carried value starts as its operand, and takes in more with each trip.
        own = [is_differentiable(x.dtype) << position for position, x in enumerate(op.inputs)]
        held, before = own, None
        while held != before:
            following = [_union(held, flow) for flow in op.result_parts(flows).carried]
            before, held = (
                held,
                [a | b for a, b in itertools.zip_longest(held, following, fillvalue=0)],
            )
        return [
            *op.parts(held).carried,
            *(_union(held, flow) for flow in op.result_parts(flows).rest),
        ]
    return flows


def _graph_flows(graph: Graph) -> list[int]:
    flows = {x: 1 << n for n, x in enumerate(graph.inputs) if is_differentiable(x.dtype)}
    for op in graph.ops:
        operands = [flows.get(x, 0) for x in op.inputs]
        if any(operands):
            flows.update(
                zip(op.outputs, (_union(operands, flow) for flow in _flows(op)), strict=True)
            )
    return [flows.get(y, 0) for y in graph.outputs]


def _bits(flags: Iterable[bool]) -> int:
    return sum(flag << position for position, flag in enumerate(flags))


def _union(sets: Sequence[int], chosen: int) -> int:
    found = 0
    while chosen:
        position = chosen.bit_length() - 1
        found, chosen = found | sets[position], chosen ^ 1 << position
    return found
