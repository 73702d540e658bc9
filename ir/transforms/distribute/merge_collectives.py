"""Joins collectives of one kind that do not wait for each other into one exchange."""

from collections.abc import Hashable
from dataclasses import dataclass

from ipusim.ir.dependencies import predecessors, sorted_ops
from ipusim.ir.editing import redirect
from ipusim.ir.graph import Graph, Op, Trait
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.merge_duplicates import signature


@dataclass(frozen=True)
class MergeCollectives(Pass):
    kinds: tuple[str, ...] = ()  # those that merge, if not all

    follows = ("Autodiff", "ShardOptimizerState")
    precedes = ("MainLoops",)

    def run(self, program: Program) -> None:
        present = {op.kind for op in program.ops() if _is_collective(op)}
        if self.kinds and present.isdisjoint(self.kinds):
            missing = " or ".join(self.kinds)
            program.note(f"merged_collectives has no effect: the program has no {missing}.")
        elif not present:
            program.note("merge_collectives has no effect: the program has no collective.")
        for graph in program.graphs():
            _merge(graph, self.kinds)


def _is_collective(op: Op) -> bool:
    return op.has(Trait.COLLECTIVE) and bool(op.inputs)


def _merge(graph: Graph, kinds: tuple[str, ...]) -> None:
    # Two collectives with equally long chains of collectives before them are independent.
    depth: dict[Op, int] = {}
    hosts: dict[Hashable, Op] = {}
    absorbed: dict[Op, tuple[Op, ...]] = {}
    for op, earlier in predecessors(graph).items():
        depth[op] = max((depth[other] for other in earlier), default=0) + _is_collective(op)
        if _is_collective(op) and (op.kind in kinds or not kinds):
            s = op.settings
            place = s.ipu, s.stage, s.phase, s.tile_set, s.section, s.recomputed
            host = hosts.setdefault((depth[op], signature(op), place), op)
            if host is not op:
                host.inputs += op.inputs
                host.outputs += op.outputs
                host.after += op.after
                absorbed[op] = (host,)
    graph.ops = [op for op in graph.ops if op not in absorbed]
    for op in graph.ops:
        op.after = redirect(op.after, absorbed)
    graph.ops = sorted_ops(graph)
