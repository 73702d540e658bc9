"""Joins the gradients of a tensor's parts, where autodiff pads each with zeros and adds them up.

Such sums are exact, so they need no rounding, and XLA computes them an element at a time.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.movement import Pad
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune


class _Part(NamedTuple):
    axis: int
    start: int
    stop: int
    values: Tensor


@dataclass(frozen=True)
class JoinPaddedParts(Pass):
    precedes = ("RoundResults",)

    @staticmethod
    def pays_off(program: Program) -> bool:
        return any(sum(isinstance(op, Pad) for op in graph.ops) > 1 for graph in program.graphs())

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            _join(graph)


def _join(graph: Graph) -> None:
    parts: dict[Tensor, list[_Part]] = {}  # of the tensors that are zero elsewhere

    def join(e: Emitter, op: Op) -> list[Tensor] | None:
        if isinstance(op, Pad) and (part := _padded_part(op)):
            parts[op.output] = [part]
        if op.kind != "add" or not all(x in parts and x.spec == op.output.spec for x in op.inputs):
            return None
        both = sorted((part for x in op.inputs for part in parts[x]), key=lambda part: part.start)
        if len({part.axis for part in both}) > 1:
            return None
        parts[op.output], axis = both, both[0].axis
        starts, stops = [part.start for part in both], [part.stop for part in both]
        if [*starts, op.output.shape[axis]] != [0, *stops]:
            return None
        return [e.op("concat", *(part.values for part in both), axis=axis)]

    if rewrite(graph, join):
        prune(graph)


def _padded_part(op: Pad) -> _Part | None:
    x, value = op.inputs
    padded = [(axis, pads) for axis, pads in enumerate(op.padding) if any(pads)]
    if len(padded) != 1 or not value.is_constant or value.data != 0:
        return None
    axis, (before, after, between) = padded[0]
    is_plain = min(before, after) >= 0 and not between
    return _Part(axis, before, before + x.shape[axis], x) if is_plain else None
