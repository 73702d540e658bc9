"""Adds the gradients of dynamic slices and gathers straight into the running total.

Such a gradient is a small patch in a tensor of zeros. Adding that tensor to the total costs its
whole size in memory and in cycles; updating the patch of the total costs only the patch.
"""

from collections import Counter
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.prune import prune
from ipusim.ir.views import zero_tensors


@dataclass(frozen=True)
class AccumulateDynamicGradients(Pass):
    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if patches := _patches(graph):
                _accumulate(graph, patches)


def _patches(graph: Graph) -> dict[Tensor, Op]:
    """The backward ops that write into zeros and have one reader, by their results."""
    found = [
        op
        for op in graph.ops
        if op.settings.section is Section.BACKWARD
        and (op.kind == "dynamic_update" or (op.kind == "scatter" and op.attrs["op"] == "add"))
    ]
    if not found:
        return {}
    zeros = zero_tensors(graph)
    reads = Counter([*graph.results, *(tensor for op in graph.ops for tensor in op.inputs)])
    ordered = {op for later in graph.ops if later.after for op in (later, *later.after)}
    return {
        op.output: op
        for op in found
        if op.inputs[0] in zeros and reads[op.output] == 1 and op not in ordered
    }


def _accumulate(graph: Graph, patches: dict[Tensor, Op]) -> None:
    def rule(emitter: Emitter, op: Op) -> list[Tensor] | None:
        if op.kind != "add" or op.inputs[0].shape != op.inputs[1].shape:
            return None
        total, term = op.inputs if op.inputs[1] in patches else op.inputs[::-1]
        source = patches.get(term)
        if source is None or source.settings.ipu != op.settings.ipu:
            return None
        emitter.origin = source.origin
        if source.kind == "scatter":
            return [emitter.op("scatter", total, *source.inputs[1:], **source.attrs)]
        patch, *starts = source.inputs[1:]
        old = emitter.op("dynamic_slice", total, *starts, sizes=patch.shape)
        return [emitter.op("dynamic_update", total, emitter.op("add", old, patch), *starts)]

    if rewrite(graph, rule):
        prune(graph)
