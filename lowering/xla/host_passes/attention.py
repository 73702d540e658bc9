"""Moves attention's scaling and its softmax's division off the scores, onto smaller tensors.

This changes the rounding, so it is only for a program that `may_reassociate`.
"""

from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.compute import Matmul, Reduction
from ipusim.ir.ops.movement import Reshape
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.views import is_view


@dataclass(frozen=True)
class ReorderAttention(Pass):
    follows = ("InlineCalls",)

    @staticmethod
    def pays_off(program: Program) -> bool:
        return program.may_reassociate and {"matmul", "exp"} <= {op.kind for op in program.ops()}

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            rewrite(graph, _Softmaxes(graph).scale_queries)
            rewrite(graph, _Softmaxes(graph).divide_after_product)
            prune(graph)


class _Softmaxes:
    """Finds each float32 `exp(x - max(x)) / sums`. No weight there exceeds 1, so none overflows."""

    def __init__(self, graph: Graph) -> None:
        self._producers, self._reads = graph.producers(), graph.reads()
        self._scores: dict[Op | None, Tensor] = {}  # by the division
        for op in graph.ops:
            if op.kind == "div" and op.output.dtype == np.float32:
                exp = self._maker(op.inputs[0], "exp")
                shift = exp and self._maker(exp.inputs[0], "sub")
                if shift and self._reduces(op, "add") and self._reduces(shift, "max"):
                    self._scores[op] = shift.inputs[0]
        masked = (self._maker(x, "add") for x in self._scores.values())
        self._scaled = {*self._scores.values(), *(op.inputs[0] for op in masked if op)}

    def _maker(self, x: Tensor, kind: str) -> Op | None:
        op = self._producers.get(x)
        return op if op and op.kind == kind else None

    def _reduces(self, op: Op, combination: str) -> bool:
        """Whether the second operand combines each row of the first."""
        rows, x = op.inputs
        source = self._producers.get(x) if x.shape == (*rows.shape[:-1], 1) else None
        while source and (is_view(source) or source.kind == "max"):  # a maximum with -inf
            source = self._producers.get(max(source.inputs, key=lambda x: x.size))
        if not isinstance(source, Reduction):
            return False
        return (source.inputs, source.axes, source.op) == ([rows], (rows.rank - 1,), combination)

    def _source(self, x: Tensor) -> Op | None:
        """The op that makes `x` for one reader. `jnp.matmul` may drop batch axes of length 1."""
        op = self._producers.get(x) if self._reads[x] == 1 else None
        keeps_rows = isinstance(op, Reshape) and op.inputs[0].shape[-2:] == x.shape[-2:]
        return self._source(op.inputs[0]) if op and keeps_rows else op

    def scale_queries(self, e: Emitter, op: Op) -> list[Tensor] | None:
        """(q @ k) / c becomes (q / c) @ k."""
        if op.kind not in ("mul", "div") or op.output not in self._scaled:
            return None
        product, factor = self._source(op.inputs[0]), op.inputs[1]
        if not isinstance(product, Matmul) or factor.shape or not factor.is_constant:
            return None
        q, k = product.inputs
        if q.dtype != np.float32 or q.size >= op.output.size:
            return None
        scores = e.op("matmul", e.op(op.kind, q, factor), k, **product.attrs)
        return [e.reshape(scores, op.output.shape)]

    def divide_after_product(self, e: Emitter, op: Op) -> list[Tensor] | None:
        """(w / sums) @ v becomes (w @ v) / sums."""
        if not isinstance(op, Matmul) or op.output.size >= op.inputs[0].size:
            return None
        (rows, v), division = op.inputs, self._source(op.inputs[0])
        last, batch = rows.rank - 1, op.batch[0]
        keeps_rows = op.contract[0] == (last,) and batch == tuple(range(len(batch)))
        if not division or division not in self._scores or not keeps_rows:
            return None
        weights, sums = division.inputs
        product = e.op("matmul", e.reshape(weights, rows.shape), v, **op.attrs)
        sums = e.reshape(sums, rows.shape[:-1] + (1,) * (product.rank - last))
        return [e.op("div", product, e.cast(sums, product.dtype))]
