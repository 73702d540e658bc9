"""Gives a training step's activations memory that lasts from one run to the next.

XLA maps a large block of scratch memory afresh for each run, and the system clears every page at
its first touch. That is a third of a small network's step. A donated buffer is cleared once.
"""

from dataclasses import dataclass

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Kind, Op, Section, Tensor, Trait
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.views import view_bases
from ipusim.lowering.xla.host_passes.fences import LEAST_BYTES, fence_results

REUSED_BYTES = 2**23  # a block of a few times this size stays with the allocator anyway
_NEVER_REPEATED = ("exp", "tanh", "erf", "logistic")  # by XLA, which keeps their results


@dataclass(frozen=True)
class KeepActivations(Pass):
    """Adds a variable for each, after the other inputs. Its old value is never read."""

    follows = ("InlineCalls",)

    @staticmethod
    def may_pay_off(program: Program) -> bool:
        gradients = (op for op in program.ops() if op.settings.section is Section.BACKWARD)
        return sum(y.nbytes for op in gradients for y in op.outputs) > REUSED_BYTES

    def run(self, program: Program) -> None:
        graph = program.main
        kept = _written_for_the_backward_pass(graph)
        if sum(x.nbytes for x in kept) < REUSED_BYTES:
            return
        fenced = fence_results(graph, kept)
        for number, x in enumerate(kept):
            variable = Emitter(graph).parameter(x.spec, f"<activation {number}>", Kind.VARIABLE)
            graph.updates[variable] = fenced.get(x, x)


def _written_for_the_backward_pass(graph: Graph) -> list[Tensor]:
    bases = view_bases(graph)

    def operands(ops: list[Op]) -> set[Tensor]:
        return {bases.get(x, x) for op in ops for x in op.inputs}

    needed = operands([op for op in graph.ops if op.settings.section is Section.BACKWARD])
    written = operands(
        [op for op in graph.ops if op.has(Trait.PRODUCT) or isinstance(op, Reduction)]
    )
    return [
        y
        for op in graph.ops
        if op.settings.section is Section.FORWARD
        for y in op.outputs
        if y in needed and y.nbytes >= LEAST_BYTES
        if y in written or op.has(Trait.PRODUCT) or op.kind in _NEVER_REPEATED
    ]
