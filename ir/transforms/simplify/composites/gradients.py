"""Finds the backward pass of each library op, in a program that JAX has already differentiated.

That pass is linear in the gradient that comes in, and its factors are tensors of the forward op.
Its composite op computes those again, and so reads only what the library would keep.
"""

import heapq
from collections.abc import Collection, Mapping

from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.composites import ACTIVATIONS
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.ops.lookups import Scatter
from ipusim.ir.transforms.simplify.composites.forward import Finder, line_of, residuals
from ipusim.ir.transforms.simplify.composites.kept import keeps_result, reading_result
from ipusim.ir.transforms.simplify.composites.regions import Region, Survey, is_backward

_LINEAR = ("add", "sub", "neg", "mul", "div", "select", "cast", "reshape", "broadcast", "identity")


def fuse_gradients(graph: Graph, finder: Finder, stacked: Mapping[Tensor, Tensor]) -> None:
    """`stacked` holds, for a result that was repeated in a backward loop, the first one."""
    if not any(map(is_backward, graph.ops)):
        return
    survey = Survey(graph)
    regions = finder.regions(survey, is_final=False)
    taken = {op for region in regions if region.gradient for op in region.ops}
    for region in regions:
        if region.gradient:
            survey.fuse(region, region.source, ())
        elif region.name != "dropout":
            result = stacked.get(region.result, region.result)
            taken.update(_Backward(survey, region, result, taken).fuse())


class _Backward:
    def __init__(
        self, survey: Survey, region: Region, result: Tensor, taken: Collection[Op]
    ) -> None:
        self._survey, self._region, self._result, self._taken = survey, region, result, taken
        self._forward = {*region.ops, *residuals(survey, region)}
        self._lines = {line_of(op) for op in region.ops}
        self._factors = {result} | {x for op in self._forward for x in (*op.inputs, *op.outputs)}

    def fuse(self) -> list[Op]:
        """Returns the ops of the backward pass, if it has one that can be told."""
        survey, region = self._survey, self._region
        incoming = self._incoming()
        own = self._linear_in(incoming)
        if not own or max(op.output.size for op in own) < region.source.size:
            return []
        members = self._forward.union(own)
        ops = survey.ancestry([op.output for op in own], members.__contains__)
        first = max(incoming, key=lambda x: x.size)
        # The gradient of the operand comes last, and so becomes the first result.
        fused = survey.fuse(
            Region(region.name, first, ops, gradient=True), first, [op.output for op in own]
        )
        if fused and keeps_result(region.name) and region.source in fused.inputs:
            position = fused.inputs.index(region.source)
            fused.body = reading_result(region.name, fused.body, position, self._result)
            fused.inputs[position] = self._result
        return own

    def _gradients(self, op: Op) -> list[Tensor]:
        """The operands in which an op is linear."""
        operands = op.inputs[2:] if isinstance(op, Scatter) else op.inputs
        return [x for x in operands if x not in self._factors and not self._survey.is_fixed(x)]

    def _may_belong(self, op: Op) -> bool:
        if not is_backward(op) or op in self._taken or line_of(op) not in self._lines:
            return False
        if op.kind in ("mul", "div", "select"):
            return len(self._gradients(op)) <= 1
        sums = isinstance(op, Reduction | Scatter) and op.op == "add"
        return op.kind in _LINEAR or (sums and self._region.name not in ACTIVATIONS)

    def _incoming(self) -> list[Tensor]:
        """The gradient of the result: what meets the forward op's insides, traced to its start."""
        survey, region = self._survey, self._region
        insides = [y for op in self._forward - survey.fixed for y in op.outputs]
        insides = [y for y in insides if y is not region.result and y in self._made_from_source()]
        meeting = {op for y in insides for op in survey.readers(y) if self._may_belong(op)}
        if not meeting and region.name == "softmax":  # its custom derivative reads only the result
            readers = (op for y in (region.result, self._result) for op in survey.readers(y))
            meeting = set(filter(self._may_belong, readers))
        if not meeting:
            return []
        op = min(meeting, key=survey.position.__getitem__)
        start = (self._gradients(op) or [x for x in op.inputs if survey.is_fixed(x)])[:1]
        while start and (earlier := survey.producers.get(start[0])) and self._may_belong(earlier):
            operands = self._gradients(earlier)
            grows = isinstance(earlier, Reduction) and earlier.inputs[0].size > region.source.size
            if len(operands) != 1 or grows or self._starts_here(earlier):
                break
            start = operands
        return start

    def _starts_here(self, op: Op) -> bool:
        """Whether an op spreads a smaller gradient over the result, as that of a sum does."""
        return op.has(Trait.VIEW) and op.inputs[0].size < op.output.size == self._region.result.size

    def _made_from_source(self) -> set[Tensor]:
        ops = sorted(self._forward, key=self._survey.position.__getitem__)
        return self._survey.varying(Region("", self._region.source, ops))

    def _linear_in(self, incoming: list[Tensor]) -> list[Op]:
        """What follows from these gradients. Another of the operand's gradients joins only where
        it comes between this op's own terms."""
        survey = self._survey
        known, waiting = set(incoming), dict[Tensor, list[Op]]()
        pending = sorted(survey.position[op] for x in incoming for op in survey.readers(x))
        found: dict[Op, None] = {}
        while pending:
            op = survey.graph.ops[heapq.heappop(pending)]
            if op in found or not self._may_belong(op):
                continue
            operands = self._gradients(op)
            if all(x in known or x in waiting for x in operands) and (
                not operands or not known.isdisjoint(operands)
            ):
                found.update(dict.fromkeys(each for x in operands for each in waiting.get(x, ())))
                found[op] = None
                known.add(op.output)
            elif op.kind == "add" and not set(incoming).intersection(operands):
                waiting[op.output] = [*(each for x in operands for each in waiting.get(x, ())), op]
            else:
                continue
            for reader in survey.readers(op.output):
                heapq.heappush(pending, survey.position[reader])
        return sorted(found, key=survey.position.__getitem__)
