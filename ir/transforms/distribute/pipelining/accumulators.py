"""Gives a tied weight an accumulator in each stage that uses it."""

import functools
from collections import Counter
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Section, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.placement.places import Place, place_of
from ipusim.ir.transforms.simplify.prune import prune


@dataclass(frozen=True)
class SplitAccumulators(Pass):
    """The parts of its gradient then cross between IPUs once a step, not once a micro-batch."""

    def run(self, program: Program) -> None:
        graph = program.main
        producers = graph.producers()
        uses = Counter([*graph.results, *(x for op in graph.ops for x in op.inputs)])

        def terms(total: Tensor) -> dict[Place | None, list[Tensor]]:
            found: dict[Place | None, list[Tensor]] = {}
            pending = [total]
            while pending:
                x = pending.pop()
                op = producers.get(x)
                is_sum = op and op.kind == "add" and all(y.spec == x.spec for y in op.inputs)
                if op and is_sum and uses[x] == 1 and op.settings.section is Section.BACKWARD:
                    pending += op.inputs[::-1]
                else:
                    found.setdefault(place_of(op) if op else None, []).append(x)
            return found

        def split(e: Emitter, op: Op) -> list[Tensor] | None:
            if op.kind != "accumulate" or len(parts := terms(op.inputs[0])) < 2:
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
