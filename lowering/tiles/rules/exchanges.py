"""Ops that move data off a tile set. Their operands travel together, in one exchange."""

from collections.abc import Sequence

from ipusim.ir.graph import Op, Tensor
from ipusim.ir.ops.exchange import AllGather, AllReduce, Grouped, IpuCopy, Permute, Transfer
from ipusim.lowering.tiles import transfers
from ipusim.lowering.tiles.mapping import Layout, ceil_div, linear_layout, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.rules.movement import plan_fill, plan_move
from ipusim.lowering.tiles.rules.registry import Layouts, or_linear, planner
from ipusim.lowering.tiles.targets import Target


@planner("host_load", "host_store", "remote_load", "remote_store")
def _transfer(op: Transfer, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    plan = transfers.plan_host_transfer if op.buffer.space == "host" else transfers.plan_streaming
    if op.outputs:
        return plan(or_linear(None, op.output, target), target)
    return plan(or_linear(layouts[-1], op.inputs[-1], target), target).replace(output_layouts=())


@planner("ipu_copy")
def _ipu_copy(op: IpuCopy, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    hops = abs(op.destination - op.source)
    plan = transfers.plan_ipu_copy(_together(op.inputs, target), target, hops)
    return plan.replace(output_layouts=_unchanged(op, layouts, target))


@planner("tile_copy")
def _tile_copy(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    return plan_move(_together(op.inputs, target), target)


@planner("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
def _collective(op: Grouped, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    group = sorted(op.groups[0])
    stride = group[1] - group[0] if len(group) > 1 else 1
    whole = _together(op.outputs if isinstance(op, AllGather) else op.inputs, target)
    plan = transfers.plan_collective(op.kind, whole, len(group), target, stride)
    if isinstance(op, AllReduce):
        return plan.replace(output_layouts=_unchanged(op, layouts, target))
    return plan


@planner("permute")
def _permute(op: Permute, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    pairs = op.pairs
    ring = 1 + max((max(pair) for pair in pairs), default=0)
    distances = [abs(source - destination) for source, destination in pairs]
    hops = max((min(distance, ring - distance) for distance in distances), default=0)
    whole = _together(op.inputs, target)
    plan = transfers.plan_ipu_copy(whole, target, hops) if hops else plan_move(whole, target)
    return plan.replace(output_layouts=_unchanged(op, layouts, target))


@planner("replica_index")
def _replica_index(op: Op, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    return plan_fill(op.output, target)


def _together(tensors: Sequence[Tensor], target: Target) -> Layout:
    """One buffer that holds all of these tensors."""
    widest = max((tensor.dtype for tensor in tensors), key=stored_itemsize, default="float32")
    nbytes = sum(tensor.size * stored_itemsize(tensor.dtype) for tensor in tensors)
    return linear_layout((ceil_div(nbytes, stored_itemsize(widest)),), widest, target)


def _unchanged(op: Op, layouts: Layouts, target: Target) -> tuple[Layout, ...]:
    pairs = zip(layouts, op.inputs, strict=True)
    return tuple(or_linear(layout, tensor, target).stored() for layout, tensor in pairs)
