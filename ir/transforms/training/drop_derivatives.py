"""Removes what only differentiation needs, once that is done."""

from collections.abc import Sequence
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Tensor
from ipusim.ir.ops.control import Call
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.composites.regions import share_bodies


@dataclass(frozen=True)
class DropDerivatives(Pass):
    """Inlines the calls that carry a custom derivative, and removes `stop_gradient`."""

    follows = ("Autodiff",)

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(op.kind in ("call", "stop_gradient") for op in graph.ops):
                rewrite(graph, _drop)
        share_bodies(program.graphs())  # those that differed only in a derivative


def _drop(e: Emitter, op: Op) -> Sequence[Tensor] | None:
    if isinstance(op, Call) and op.derivative:
        return e.inline(op.body, op.inputs)
    return op.inputs if op.kind == "stop_gradient" else None
