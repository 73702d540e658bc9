"""Which ops tiled execution runs tile by tile, so that a report can list the others."""

from collections.abc import Iterable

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


def whole_ops_notes(planned: Iterable[tuple[Op, OpPlan]]) -> list[str]:
    """The report's sentence on the ops that run whole, if there are any."""
    whole = dict.fromkeys(str(op) for op, plan in planned if runs_whole(op, plan))
    if not whole:
        return []
    return [f"Tiled execution runs these ops whole, not tile by tile: {'; '.join(whole)}."]
