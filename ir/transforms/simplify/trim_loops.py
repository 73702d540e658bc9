"""Removes the stacked results of loops that nothing reads, and the operands that no trip reads.

Autodiff and recomputation leave such stacks behind, and each holds a value for every trip.
"""

from dataclasses import dataclass

from ipusim.ir.editing import clone
from ipusim.ir.graph import Graph, Tensor
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune


@dataclass(frozen=True)
class TrimLoops(Pass):
    follows = ("Autodiff", "Recompute")

    def run(self, program: Program) -> None:
        if any(isinstance(op, Loop) for op in program.ops()):
            _trim_graph(program.main)
        elif any(op.subgraphs for op in program.main.ops):
            prune(program.main)


def _trim_graph(graph: Graph) -> None:
    if not any(op.subgraphs for op in graph.ops):
        return
    prune(graph)
    read = set(graph.results)
    for op in reversed(graph.ops):
        if isinstance(op, Loop) and op.condition is None:
            _trim_loop(op, read)
        else:
            for subgraph in op.subgraphs:
                _trim_graph(subgraph)
        read.update(op.inputs)
    prune(graph)


def _trim_loop(loop: Loop, read: set[Tensor]) -> None:
    body = loop.body = clone(loop.body)  # another loop may share it
    stacks = {stack: row for stack, row in loop.stacks.items() if stack in read}
    loop.outputs = [*loop.result_parts(loop.outputs).carried, *stacks]
    body.outputs = [*loop.result_parts(body.outputs).carried, *stacks.values()]
    prune(body)
    _trim_graph(body)
    used = body.reads()
    carried, scanned, captured = loop.parameters
    kept = Parts(carried, [x for x in scanned if used[x]], [x for x in captured if used[x]])
    loop.rebind(kept, loop.bindings)
