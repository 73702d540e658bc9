"""The collectives that take a tensor from one way of lying over a group to another."""

import numpy as np

from ipusim.ir.axes import SUM
from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Op, Tensor, constant
from ipusim.ir.ops.exchange import Groups
from ipusim.ir.ops.shardings import Reshard
from ipusim.ir.transforms.memory.sharding import pieces
from ipusim.ir.transforms.memory.sharding.forms import Split


def rank_in(e: Emitter, groups: Groups) -> Tensor:
    """This replica's place in its group."""
    ranks = np.argsort(np.ravel(groups)) % len(groups[0])
    index = e.op("replica_index")
    if np.array_equal(ranks, np.arange(len(ranks))):
        return index
    return e.reshape(e.op("dynamic_slice", constant(ranks, np.int32), index, sizes=(1,)), ())


def lower_reshard(e: Emitter, op: Op) -> list[Tensor] | None:
    if not isinstance(op, Reshard):
        return None
    (x,), groups, count = op.inputs, op.groups, len(op.groups[0])
    source, target = (each and Split(*each) for each in (op.gathered, op.scattered))
    if target and (source or op.reduced):
        parts = pieces.stacked(e, x, target, count)
        if source:
            swapped = e.op("all_to_all", parts, groups=groups)
            return [pieces.unstacked(e, swapped, source, op.output.shape)]
        own = e.op("reduce_scatter", parts, groups=groups, op=op.reduced)
        return [e.reshape(own, op.output.shape)]
    if source:
        return [pieces.unstacked(e, e.op("all_gather", x, groups=groups), source, op.output.shape)]
    if op.reduced:
        return [e.op("all_reduce", x, groups=groups, op=op.reduced)]
    return [pieces.piece(e, x, target or SUM, rank_in(e, groups), count)]
