"""Keeps XLA from computing again what it has to write out anyway.

XLA copies cheap elementwise ops into every kernel that reads their result. Along a residual path
each kernel then repeats all the layers before it, and one that transposes does so an element at a
time. A convolution needs its operands in memory, so a fence there costs nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jax import Array

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Section, Spec, Tensor, Trait
from ipusim.ir.ops.compute import Conv
from ipusim.ir.ops.registry import define
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.views import view_bases
from ipusim.lowering.xla import compat
from ipusim.lowering.xla.rules import rule

LEAST_BYTES = 2**16  # a smaller tensor is quick to compute again


@define("fence", Trait.UNCHANGED)
class Fence(Op):
    """Nothing is fused across it, and no result is read before all operands are ready."""

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return operands


@rule("fence")
def _fence(op: Fence, *operands: Array) -> Sequence[Array]:
    return compat.fence(operands)


@dataclass(frozen=True)
class FenceConvolutions(Pass):
    follows = ("ChannelsLast", "StoreConstants", "BatchBlocks")

    @staticmethod
    def pays_off(program: Program) -> bool:
        return any(map(_is_large_convolution, program.ops()))

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            bases, convolutions = view_bases(graph), filter(_is_large_convolution, graph.ops)
            fence_results(graph, [bases.get(x, x) for op in convolutions for x in op.inputs])
            _tie_gradients(graph)


def _is_large_convolution(op: Op) -> bool:
    return isinstance(op, Conv) and op.inputs[0].nbytes >= LEAST_BYTES


def fence_results(graph: Graph, tensors: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """Fences those that an elementwise op makes, and returns what now stands for each."""
    wanted, fenced = set(tensors), {}

    def fence(e: Emitter, op: Op) -> list[Tensor] | None:
        if not op.has(Trait.ELEMENTWISE) or wanted.isdisjoint(op.outputs):
            return None
        fenced[op.output] = e.op("fence", e.copy_ops([op], {})[0].output)
        return [fenced[op.output]]

    rewrite(graph, fence)
    return fenced


def _tie_gradients(graph: Graph) -> None:
    """XLA would leave the weights' gradients to the end, and keep all that they read till then."""
    waiting: dict[Tensor, Op] = {}
    fenced: dict[Tensor, Tensor] = {}

    def tie(e: Emitter, op: Op) -> list[Tensor] | None:
        op.inputs = [fenced.get(x, x) for x in op.inputs]
        if not _is_large_convolution(op) or op.settings.section is not Section.BACKWARD:
            return None
        first = next((waiting.pop(x) for x in op.inputs if x in waiting), None)
        if first is None:
            waiting.update(dict.fromkeys(op.inputs, op))
            return None
        both = [first.output, e.copy_ops([op], {})[0].output]
        fenced[first.output], result = e.emit("fence", both).outputs
        return [result]

    rewrite(graph, tie)
