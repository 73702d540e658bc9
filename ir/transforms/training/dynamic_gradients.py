"""Adds the gradients of dynamic slices and gathers straight into the running total.

Such a gradient is a small patch in a tensor of zeros. Adding that tensor to the total costs its
whole size in memory and in cycles; updating the patch of the total costs only the patch.
A loop that sums a gradient over its trips likewise starts from the total, and not from zeros.
"""

from collections import Counter
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.views import zero_tensors


@dataclass(frozen=True)
class AccumulateDynamicGradients(Pass):
    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(op.kind == "loop" for op in graph.ops):
                _continue_sums(graph)
        for graph in program.graphs():
            if patches := _patches(graph):
                _accumulate(graph, patches)


def _reads(graph: Graph) -> Counter[Tensor]:
    return Counter([*graph.results, *(tensor for op in graph.ops for tensor in op.inputs)])


def _sums_in_loops(graph: Graph) -> dict[Tensor, tuple[Op, int]]:
    """The results of loops that add one term a trip to zeros, with their loop and position."""
    zeros, found = zero_tensors(graph), {}
    for loop in graph.ops:
        if loop.kind == "loop" and loop.attrs["condition"] is None:
            body = loop.attrs["body"]
            producers, reads = body.producers(), _reads(body)
            for i in range(loop.attrs["carried"]):
                old, new = body.inputs[i], body.outputs[i]
                adds = new in producers and producers[new].kind == "add"
                is_sum = adds and old in producers[new].inputs and reads[old] == reads[new] == 1
                if is_sum and loop.inputs[i] in zeros:
                    found[loop.outputs[i]] = loop, i
    return found


def _continue_sums(graph: Graph) -> None:
    sums, reads = _sums_in_loops(graph), _reads(graph)
    producers, accumulators = graph.producers(), set(graph.inputs)
    absorbed: dict[Op, Tensor] = {}
    starts: dict[Op, list[tuple[int, Tensor, Op | None]]] = {}
    for op in graph.ops:
        if op.kind != "add" or op.settings.section is not Section.BACKWARD:
            continue
        total, term = op.inputs
        view = producers.get(term)
        view = view if view and view.kind == "transpose" else None
        result = view.inputs[0] if view else term
        is_private = reads[term] == reads[result] == 1 and total.spec == term.spec
        if total in accumulators and result in sums and is_private:
            loop, position = sums[result]
            starts.setdefault(loop, []).append((position, total, view))
            absorbed[op] = term

    def rule(emitter: Emitter, op: Op) -> list[Tensor] | None:
        for position, total, view in starts.get(op, ()):
            if view:
                order = view.attrs["permutation"]
                inverse = tuple(map(order.index, range(len(order))))
                total = emitter.op("transpose", total, permutation=inverse)
            op.inputs[position] = total
        return [absorbed[op]] if op in absorbed else None

    if absorbed:
        rewrite(graph, rule)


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
    reads = _reads(graph)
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
