"""Gives a tied weight an accumulator in each stage that uses it, but only one on an IPU."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Purpose, Section, Tensor
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.pipelining.schedule import Cell
from ipusim.ir.transforms.distribute.placement.places import Place, place_of
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.main_loops import gradient_terms


@dataclass(frozen=True)
class SplitAccumulators(Pass):
    """The parts of its gradient then cross between IPUs once a step, not once a micro-batch."""

    follows = ("Autodiff", "FollowPlacement")
    precedes = ("Offload", "MainLoops")

    def run(self, program: Program) -> None:
        graph = program.main
        producers, uses = graph.producers(), graph.reads()

        def terms(total: Tensor) -> dict[Place | None, list[Tensor]]:
            found: dict[Place | None, list[Tensor]] = {}
            for x in gradient_terms(total, producers, uses):
                found.setdefault(place_of(producers[x]) if x in producers else None, []).append(x)
            return found

        def split(e: Emitter, op: Op) -> list[Tensor] | None:
            if not isinstance(op, Accumulate) or len(parts := terms(op.inputs[0])) < 2:
                return None
            add, totals = functools.partial(e.op, "add"), []
            for own in parts.values():
                with e.like(producers.get(own[0])):
                    part = functools.reduce(add, own)
                    with e.like(section=Section.UPDATE):
                        totals.append(e.op("accumulate", part, **op.attrs))
            return [functools.reduce(add, totals)]

        if rewrite(graph, split):
            prune(graph)


def shared_accumulators(graph: Graph, loop: Loop, cells: Mapping[Op, Cell]) -> dict[Tensor, Tensor]:
    """The loop's accumulators that can add into another on their unit, each with that other.

    They are those whose totals are only ever added together.
    """
    readers, uses, makers = graph.consumers(), graph.reads(), loop.body.producers()

    def whole_sum(x: Tensor) -> Tensor:
        while uses[x] == 1 and x in readers and readers[x][0].kind == "add":
            x = readers[x][0].output
        return x

    groups: dict[Hashable, dict[Cell, Tensor]] = {}
    for total, (old, new) in zip(loop.outputs, loop.carries(loop.body), strict=False):
        if old.purpose is Purpose.ACCUMULATOR and new in makers:
            cell = cells[makers[new]]
            groups.setdefault((whole_sum(total), total.spec, cell.unit), {})[cell] = old
    return {old: first for first, *others in map(dict.values, groups.values()) for old in others}
