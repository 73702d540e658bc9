"""Moves attention's scaling and its softmax's division off the scores, onto smaller tensors.

This changes the rounding, so it is only for a program that `may_reassociate`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.compute import Matmul
from ipusim.ir.ops.movement import Reshape
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune


@dataclass(frozen=True)
class ReorderAttention(Pass):
    follows = ("InlineCalls",)

    @staticmethod
    def pays_off(program: Program) -> bool:
        kinds = {op.kind for op in program.ops()}
        return program.may_reassociate and {"matmul", "exp"} <= kinds

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            for match in (_scale_queries, _divide_after_product):
                _apply(graph, match)
            prune(graph)


Source = Callable[[Tensor], Op | None]  # the op that makes a tensor for one reader alone
Match = Callable[[Emitter, Op, Source], Tensor | None]


def _apply(graph: Graph, match: Match) -> None:
    producers, reads = graph.producers(), graph.reads()

    def source(x: Tensor) -> Op | None:
        op = producers.get(x) if reads[x] == 1 else None
        # `jnp.matmul` drops batch axes of length 1, and puts them back.
        keeps_rows = isinstance(op, Reshape) and op.inputs[0].shape[-2:] == x.shape[-2:]
        return source(op.inputs[0]) if op and keeps_rows else op

    def rule(e: Emitter, op: Op) -> list[Tensor] | None:
        is_float = len(op.outputs) == 1 and op.output.dtype == np.float32
        result = match(e, op, source) if is_float else None
        return [e.reshape(result, op.output.shape)] if result else None

    rewrite(graph, rule)


def _scale_queries(e: Emitter, op: Op, source: Source) -> Tensor | None:
    """(q @ k) / c becomes (q / c) @ k."""
    if op.kind not in ("mul", "div") or op.inputs[1].shape or not op.inputs[1].is_constant:
        return None
    product = source(op.inputs[0])
    if not isinstance(product, Matmul):
        return None
    q, k = product.inputs
    if q.dtype != np.float32 or q.size >= op.output.size:
        return None
    return e.op("matmul", e.op(op.kind, q, op.inputs[1]), k, **product.attrs)


def _divide_after_product(e: Emitter, op: Op, source: Source) -> Tensor | None:
    """(w / sums) @ v becomes (w @ v) / sums, where each row of w has one sum."""
    if not isinstance(op, Matmul) or op.output.size >= op.inputs[0].size:
        return None
    (scores, v), division = op.inputs, source(op.inputs[0])
    last, batch = scores.rank - 1, op.batch[0]
    keeps_rows = op.contract[0] == (last,) and batch == tuple(range(len(batch)))
    if not division or division.kind != "div" or not keeps_rows or scores.dtype != np.float32:
        return None
    weights, sums = division.inputs
    if weights.size != scores.size or sums.shape != (*weights.shape[:-1], 1):
        return None
    product = e.op("matmul", e.reshape(weights, scores.shape), v, **op.attrs)
    return e.op("div", product, e.reshape(sums, scores.shape[:-1] + (1,) * (product.rank - last)))
