"""Removes the stacked results of loops that nothing reads, and the operands that no trip reads.

Autodiff and recomputation leave such stacks behind, and each holds a value for every trip.
"""

from dataclasses import dataclass

from ipusim.ir.editing import clone
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune


@dataclass(frozen=True)
class TrimLoops(Pass):
    def run(self, program: Program) -> None:
        _trim_graph(program.main)


def _trim_graph(graph: Graph) -> None:
    if not any(op.subgraphs for op in graph.ops):
        return
    prune(graph)
    read = set(graph.results)
    for op in reversed(graph.ops):
        if op.kind == "loop" and op.attrs["condition"] is None:
            _trim_loop(op, read)
        else:
            for subgraph in op.subgraphs:
                _trim_graph(subgraph)
        read.update(op.inputs)
    prune(graph)


def _trim_loop(op: Op, read: set[Tensor]) -> None:
    body = op.attrs["body"] = clone(op.attrs["body"])  # another loop may share it
    carried, end = op.attrs["carried"], op.attrs["carried"] + op.attrs["sliced"]
    kept = [i for i, result in enumerate(op.outputs) if i < carried or result in read]
    op.outputs, body.outputs = [op.outputs[i] for i in kept], [body.outputs[i] for i in kept]
    prune(body)
    _trim_graph(body)
    used = {*body.outputs, *(tensor for inner in body.ops for tensor in inner.inputs)}
    kept = [i for i, tensor in enumerate(body.inputs) if i < carried or tensor in used]
    op.inputs, body.inputs = [op.inputs[i] for i in kept], [body.inputs[i] for i in kept]
    op.attrs["sliced"] = sum(carried <= i < end for i in kept)
