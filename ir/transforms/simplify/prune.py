"""Removes ops whose results nothing needs."""

from dataclasses import dataclass

from ipusim.ir.editing import rewrite
from ipusim.ir.graph import Graph, Op
from ipusim.ir.ops.exchange import RemoteLoad
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program


@dataclass(frozen=True)
class Prune(Pass):
    def run(self, program: Program) -> None:
        for graph in program.graphs():
            prune(graph)


def prune(graph: Graph) -> None:
    needed = set(graph.results)
    dead: set[Op] = set()
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs) or (op.resources and not isinstance(op, RemoteLoad)):
            needed.update(op.inputs)
        else:
            dead.add(op)
    if dead and any(op.after for op in graph.ops):
        rewrite(graph, lambda _, op: op.outputs if op in dead else None)
    elif dead:
        graph.ops = [op for op in graph.ops if op not in dead]
