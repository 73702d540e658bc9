"""Folds into a reduce what its vertices do anyway: widening narrow floats, and squaring."""

from dataclasses import dataclass

import numpy as np

from ipusim.ir.dependencies import constrained
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, is_float
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.ops.elementwise import Cast, IntegerPow
from ipusim.ir.ops.movement import Broadcast, Reshape
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

_LINKS = (Reduction, Cast, Reshape, Broadcast)


@dataclass(frozen=True)
class FuseReductions(Pass):
    """`jnp.sum(x * x)` of halves is a mul, a cast, a reduce and a cast; on an IPU it is one op."""

    follows = ("Autodiff",)

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(isinstance(op, Reduction) for op in graph.ops):
                feeders = _sole_feeders(graph)
                if _fuse_casts(graph, feeders):
                    feeders = _sole_feeders(graph)
                _fuse_squares(graph, feeders)


def _fuse_casts(graph: Graph, feeder: dict[Op, Op]) -> bool:
    fused: dict[Op, tuple[Op, Op]] = {}
    for narrow in (op for op in graph.ops if isinstance(op, Cast)):
        reduce = feeder.get(narrow)
        # `keepdims` puts a view between the reduce and the cast.
        if isinstance(reduce, Reshape | Broadcast):
            reduce = feeder.get(reduce) if reduce.output.size == reduce.inputs[0].size else None
        widen = feeder.get(reduce) if isinstance(reduce, Reduction) else None
        if reduce and isinstance(widen, Cast) and _round_trips(widen, narrow):
            fused[narrow] = (widen, reduce)
    absorbed = {op for narrow, pair in fused.items() for op in (*pair, feeder[narrow])}

    def rule(emitter: Emitter, op: Op) -> list[Tensor] | None:
        if op not in fused:
            return op.outputs if op in absorbed else None
        widen, reduce = fused[op]
        with emitter.like(reduce):
            result = emitter.op("reduce", widen.inputs[0], **reduce.attrs)
            return [emitter.reshape(result, op.output.shape)]

    return bool(fused) and rewrite(graph, rule)


def _fuse_squares(graph: Graph, feeders: dict[Op, Op]) -> None:
    squares = {
        op: source
        for op, source in feeders.items()
        if isinstance(op, Reduction) and op.op == "add" and _is_square(source)
    }
    absorbed = set(squares.values())

    def rule(emitter: Emitter, op: Op) -> list[Tensor] | None:
        if op not in squares:
            return op.outputs if op in absorbed else None
        return [emitter.op("reduce", squares[op].inputs[0], **op.attrs | {"op": "square_add"})]

    if squares:
        rewrite(graph, rule)


def _sole_feeders(graph: Graph) -> dict[Op, Op]:
    """For reductions, casts and views, the op that makes it, if that op serves nothing else."""
    producers, reads = graph.producers(), graph.reads()
    ordered = constrained(graph)
    feeders: dict[Op, Op] = {}
    for op in [op for op in graph.ops if isinstance(op, _LINKS)]:
        x = op.inputs[0] if len(op.inputs) == 1 else None
        if x in producers and reads[x] == 1:
            source = producers[x]
            if source.settings == op.settings and source not in ordered:
                feeders[op] = source
    return feeders


def _round_trips(widen: Op, narrow: Op) -> bool:
    dtype = widen.inputs[0].dtype
    is_half = is_float(dtype) and dtype.itemsize == 2
    return is_half and widen.output.dtype == np.float32 and narrow.output.dtype == dtype


def _is_square(op: Op) -> bool:
    return (
        op.kind == "square"
        or (op.kind == "mul" and op.inputs[0] is op.inputs[1])
        or (isinstance(op, IntegerPow) and op.exponent == 2)
    )
