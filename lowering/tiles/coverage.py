"""Which ops tiled execution runs tile by tile, so that a report can list the others."""

from ipusim.ir.graph import Op, Trait
from ipusim.ir.ops.compute import Conv, Matmul, Reduction
from ipusim.ir.ops.lookups import Gather, Scatter, ScatterReduce
from ipusim.ir.ops.tile_programs import OnTiles
from ipusim.lowering.tiles.op_plan import OpPlan

Planned = Reduction | Matmul | Conv | Gather | Scatter | ScatterReduce


def runs_whole(op: Op, plan: OpPlan) -> bool:
    """Whether tiled execution computes an op on whole tensors. Moving data does not count."""
    if not isinstance(op, Planned):
        return op.has(Trait.COMPUTE) and not isinstance(op, OnTiles)
    empty = not all(tensor.size for tensor in (*op.inputs, *op.outputs))
    # Booleans have no sums or products to keep partials of.
    logical = not isinstance(op, Reduction | Gather) and op.output.dtype.kind == "b"
    return plan.detail is None or empty or logical
