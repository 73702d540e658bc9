"""Adds the gradients of dynamic slices and gathers straight into the running total.

Such a gradient is a small patch in a tensor of zeros. Adding that tensor to the total costs its
whole size in memory and in cycles; updating the patch of the total costs only the patch.
A loop that sums a gradient over its trips likewise starts from the total, and not from zeros.
"""

from dataclasses import dataclass

from ipusim.ir.dependencies import constrained
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.lookups import Scatter
from ipusim.ir.ops.movement import DynamicUpdate, Transpose
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.training.sums import sum_type
from ipusim.ir.views import zero_tensors


@dataclass(frozen=True)
class AccumulateDynamicGradients(Pass):
    follows = ("MainLoops",)  # which makes the accumulators
    precedes = ("Pipeline", "Schedule")

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            has_loop = any(isinstance(op, Loop) for op in graph.ops)
            if has_loop and any(map(_adds_gradients, graph.ops)):
                _continue_sums(graph)
        for graph in program.graphs():
            if patches := _patches(graph):
                _accumulate(graph, patches)


def _sums_in_loops(graph: Graph) -> dict[Tensor, tuple[Loop, int]]:
    """The results of loops that add one term a trip to zeros, with their loop and position."""
    zeros, found = zero_tensors(graph), {}
    for loop in graph.ops:
        if isinstance(loop, Loop) and loop.condition is None:
            producers, reads = loop.body.producers(), loop.body.reads()
            for i, (old, new) in enumerate(loop.carries(loop.body)):
                adds = new in producers and producers[new].kind == "add"
                is_sum = adds and old in producers[new].inputs and reads[old] == reads[new] == 1
                if is_sum and loop.inputs[i] in zeros:
                    found[loop.outputs[i]] = loop, i
    return found


def _adds_gradients(op: Op) -> bool:
    return op.kind == "add" and op.settings.section is Section.BACKWARD


def _continue_sums(graph: Graph) -> None:
    sums, reads = _sums_in_loops(graph), graph.reads()
    producers, accumulators = graph.producers(), set(graph.inputs)
    absorbed: dict[Op, Tensor] = {}
    starts: dict[Op, list[tuple[int, Tensor, Transpose | None]]] = {}
    for op in filter(_adds_gradients, graph.ops):
        total, term = op.inputs
        maker = producers.get(term)
        view = maker if isinstance(maker, Transpose) else None
        result = view.inputs[0] if view else term
        is_private = reads[term] == reads[result] == 1 and total.spec == term.spec
        if total in accumulators and result in sums and is_private:
            loop, position = sums[result]
            starts.setdefault(loop, []).append((position, total, view))
            absorbed[op] = term

    def rule(emitter: Emitter, op: Op) -> list[Tensor] | None:
        for position, total, view in starts.get(op, ()):
            if view:
                total = emitter.op("transpose", total, permutation=view.inverse)
            op.inputs[position] = total
        return [absorbed[op]] if op in absorbed else None

    if absorbed:
        rewrite(graph, rule)


def _patches(graph: Graph) -> dict[Tensor, Op]:
    """The backward ops that write into zeros and have one reader, by their results."""
    found = [
        op
        for op in graph.ops
        if isinstance(op, DynamicUpdate) or (isinstance(op, Scatter) and op.op == "add")
        if op.settings.section is Section.BACKWARD
    ]
    if not found:
        return {}
    zeros = zero_tensors(graph)
    reads = graph.reads()
    ordered = constrained(graph)
    return {
        op.output: op
        for op in found
        if op.inputs[0] in zeros and reads[op.output] == 1 and op not in ordered
    }


def _accumulate(graph: Graph, patches: dict[Tensor, Op]) -> None:
    reads = graph.reads()
    for op in graph.ops:  # on its way into a wider total
        is_private = isinstance(op, Cast) and op.inputs[0] in patches and reads[op.output] == 1
        if is_private and op.output.dtype == sum_type(op.inputs[0].dtype):
            patches[op.output] = patches[op.inputs[0]]

    def rule(emitter: Emitter, op: Op) -> list[Tensor] | None:
        if op.kind != "add" or op.inputs[0].shape != op.inputs[1].shape:
            return None
        total, term = op.inputs if op.inputs[1] in patches else op.inputs[::-1]
        source = patches.get(term)
        if source is None or source.settings.ipu != op.settings.ipu:
            return None
        emitter.origin = source.origin
        if isinstance(source, Scatter):
            _, indices, updates = source.inputs
            updates = emitter.cast(updates, total.dtype)
            return [emitter.op("scatter", total, indices, updates, **source.attrs)]
        patch, *starts = source.inputs[1:]
        old = emitter.op("dynamic_slice", total, *starts, sizes=patch.shape)
        new = emitter.op("add", old, emitter.cast(patch, total.dtype))
        return [emitter.op("dynamic_update", total, new, *starts)]

    if rewrite(graph, rule):
        prune(graph)
