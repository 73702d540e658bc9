"""Gives equal calls one graph, which JAX then traces and lowers once."""

from collections.abc import Hashable
from dataclasses import dataclass

from ipusim.ir.graph import Graph
from ipusim.ir.ops.control import Call
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.merge_duplicates import content


@dataclass(frozen=True)
class ShareCalls(Pass):
    """The layers of different stages differ only in where they run, and the host is one place."""

    follows = ("RollPipeline", "SeedRounding", "AddChecks", "WriteOutFills")

    @staticmethod
    def pays_off(program: Program) -> bool:
        return len({op.settings.ipu for op in program.ops() if isinstance(op, Call)}) > 1

    def run(self, program: Program) -> None:
        by_content: dict[Hashable, Graph] = {}
        shared: dict[Graph, Graph] = {}
        for graph in program.graphs():
            for op in graph.ops:
                if isinstance(op, Call):
                    op.body, op.origins = shared[op.body], ()
            shared[graph] = by_content.setdefault(content(graph), graph)
