"""Has XLA write out a filled matrix before it multiplies by it.

In JAX 0.10.2 the CPU backend fuses a broadcast scalar, the matmul or convolution that reads it,
and a reduction or pool of the result into one kernel, which computes garbage.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array, lax

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Spec, Tensor, Trait
from ipusim.ir.ops.compute import Matmul, Reduction
from ipusim.ir.ops.control import Control, Loop
from ipusim.ir.ops.lookups import Gather
from ipusim.ir.ops.registry import define
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.lowering.xla.rules import rule

_KEEP_FILLS = (Trait.ELEMENTWISE, Trait.VIEW, Trait.MOVEMENT, Trait.UNCHANGED)


@define("write_out", Trait.MOVEMENT)
class WriteOut(Op):
    def infer(self, x: Spec) -> Spec:
        return x


@rule("write_out")
def _write_out(op: WriteOut, x: Array) -> Array:
    # XLA drops a barrier before it fuses. The reversal behind it stays, and is not fused.
    longest = (int(np.argmax(x.shape)),)
    return lax.rev(lax.optimization_barrier(lax.rev(x, longest)), longest)


@dataclass(frozen=True)
class WriteOutFills(Pass):
    follows = ("ChannelsLast", "StoreConstants", "BatchBlocks")

    @staticmethod
    def is_needed(program: Program) -> bool:
        return bool(_Search(program).filled)

    def run(self, program: Program) -> None:
        filled = _Search(program).filled

        def write_out(e: Emitter, op: Op) -> Sequence[Tensor] | None:
            for side, x in enumerate(op.inputs):
                if (op, side) in filled:
                    op.inputs[side] = e.op("write_out", x)
            return None

        for graph in program.graphs():
            rewrite(graph, write_out)


class _Search:
    """Counts the distinct values that XLA can see in each tensor.

    A count may be too low, which costs no more than a copy.

    Attributes:
        filled: The operands of products, by position, that have one value for each matrix.
    """

    def __init__(self, program: Program) -> None:
        self.filled: set[tuple[Op, int]] = set()
        self._seen: dict[tuple[Graph, tuple[int, ...]], list[int]] = {}
        self._through(program.main, [x.size for x in program.main.inputs])

    def _through(self, graph: Graph, given: Sequence[int]) -> list[int]:
        key = graph, tuple(given)
        if key not in self._seen:
            counts = dict(zip(graph.inputs, given, strict=True))
            for op in graph.ops:
                operands = [counts.get(x) or _count(x) for x in op.inputs]
                counts.update(zip(op.outputs, self._results(op, operands), strict=True))
            self._seen[key] = [counts.get(x) or _count(x) for x in graph.outputs]
        return self._seen[key]

    def _results(self, op: Op, counts: list[int]) -> list[int]:
        if isinstance(op, Control):
            return self._control(op, op.selection(counts)[1])
        if op.has(Trait.PRODUCT):
            for side, x in enumerate(op.inputs[:2]):
                batch = op.batch[side] if isinstance(op, Matmul) else ()
                if counts[side] <= math.prod(x.shape[axis] for axis in batch) < x.size:
                    self.filled.add((op, side))
        if op.has(Trait.UNCHANGED):
            return counts[: len(op.outputs)]
        if isinstance(op, Gather):
            return [1 if counts[0] == 1 else op.output.size]
        if op.inputs and (isinstance(op, Reduction) or any(map(op.has, _KEEP_FILLS))):
            pairs = list(zip(counts, op.inputs, strict=True))
            return [max(_share(count, x, y) for count, x in pairs) for y in op.outputs]
        return [y.size for y in op.outputs]

    def _control(self, op: Control, counts: list[int]) -> list[int]:
        triples = zip(counts, op.arguments, op.bodies[0].inputs, strict=True)
        counts = [_share(*triple) for triple in triples]
        if isinstance(op, Loop) and op.count != 1 and op.unroll == 1:
            for position, (old, new) in enumerate(op.carries(op.body)):
                if new is not old:  # so XLA does not see its first value in the body
                    counts[position] = old.size
        results = {graph: self._through(graph, counts) for graph in op.subgraphs}
        return [min(each) for each in zip(*(results[body] for body in op.bodies), strict=True)]


def _count(x: Tensor) -> int:
    """XLA turns a constant whose elements are all equal into a broadcast."""
    if x.is_constant and x.data is not None and x.size:
        first = x.data.flat[0]
        if first == x.data.flat[-1] and np.all(x.data == first):
            return 1
    return x.size


def _share(count: int, whole: Tensor, part: Tensor) -> int:
    return count if part.size >= whole.size else -(-count * part.size // whole.size)
