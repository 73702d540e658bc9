"""Carries one extra value through a whole program, in the order in which its ops run."""

from collections.abc import Callable

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Op, Tensor
from ipusim.ir.ops.control import Control, Loop
from ipusim.ir.program import Program


def carry_through(
    program: Program,
    start: Callable[[Emitter], Tensor],
    advance: Callable[[Emitter, Op, Tensor], Tensor],
) -> Tensor:
    """Return the value at the end of the main graph.

    `advance` is called after each op with the value before it, and gives the value after it.
    Every subgraph takes and returns the value first, so an op with subgraphs has as its first
    result what they made of it. A loop's condition only reads it.
    """
    graphs = program.graphs()
    conditions = {op.condition for op in program.ops() if isinstance(op, Loop)}
    spec = None
    for graph in reversed(graphs):
        originals, graph.ops = graph.ops, []
        emitter = Emitter(graph)
        if spec is None:
            value = start(emitter)
            spec = value.spec
        else:
            value = Tensor(*spec)
            graph.inputs.insert(0, value)
        for op in originals:
            if isinstance(op, Control):
                _pass_down(op, value)
            graph.ops.append(op)
            with emitter.like(op):
                value = advance(emitter, op, value)
        if graph is program.main:
            last = value
        elif graph not in conditions:
            graph.outputs.insert(0, value)
    return last


def _pass_down(op: Control, value: Tensor) -> None:
    selector, arguments = op.selection(op.inputs)
    op.inputs = [*selector, value, *arguments]
    op.outputs.insert(0, Tensor(*value.spec))
    op.in_place = ()
    if isinstance(op, Loop):
        op.carried += 1
