"""Opens calls, so that the host passes after it see across layers. XLA inlines them anyway."""

from collections.abc import Sequence
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Tensor
from ipusim.ir.ops.control import Call
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program


@dataclass(frozen=True)
class InlineCalls(Pass):
    follows = ("SeedRounding", "AddChecks")

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            rewrite(graph, _inline)


def _inline(e: Emitter, op: Op) -> Sequence[Tensor] | None:
    return e.inline(op.body, op.inputs) if isinstance(op, Call) and not op.derivative else None
