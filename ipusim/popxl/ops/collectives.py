"""Ops between replicas, and between the IPUs of one replica. A `group` of None is all replicas."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

import ipusim.ir as ir
from ipusim._graphcore.errors import (
    BadType,
    BadValue,
    Unsupported,
    as_popart_errors,
    popart_exception,
)
from ipusim._graphcore.placement import CommGroup, CommGroupType
from ipusim.ir.editing import with_entry
from ipusim.ir.graph import constant
from ipusim.ir.ops.exchange import COLLECTIVE_REDUCTIONS, all_replicas
from ipusim.popxl._checks import check_in_graph, check_operands, one_of
from ipusim.popxl._kernels import add_node
from ipusim.popxl._nodes import GradientRequest, GradientRule, Leaf, emitted
from ipusim.popxl._tensor import Place, Tensor, TensorSpec
from ipusim.popxl.context import get_current_graph, get_ir
from ipusim.popxl.ops._shapes import checked_axis, reshape
from ipusim.popxl.ops._transfers import init
from ipusim.popxl.replica_grouping import ReplicaGrouping

__all__ = [
    "CollectiveOps",
    "CommGroup",
    "CommGroupType",
    "all_reduce",
    "all_reduce_identical_grad_inputs",
    "all_reduce_identical_inputs",
    "replica_sharded_slice",
    "replicated_all_gather",
    "replicated_all_reduce",
    "replicated_all_reduce_",
    "replicated_reduce_scatter",
    "replicated_slice",
]

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]
Group = ReplicaGrouping | None


def to_collective_op(op: CollectiveOps) -> str:
    """What a C++ op's binding takes for `op`."""
    return one_of("op", op, COLLECTIVE_REDUCTIONS)


def replicated_all_reduce(t: Tensor, op: CollectiveOps = "add", group: Group = None) -> Tensor:
    """The reduction over the replica's group. It has no gradient."""
    return _all_reduce("ReplicatedAllReduce", t, op, group, {})


def replicated_all_reduce_(t: Tensor, op: CollectiveOps = "add", group: Group = None) -> Tensor:
    return _all_reduce("ReplicatedAllReduceInplace", t, op, group, {0: 0})


def _all_reduce(type: str, t: Tensor, op: str, group: Group, writes: dict[int, int]) -> Tensor:
    one_of("op", op, COLLECTIVE_REDUCTIONS)
    groups = None if group is None else _grouping(group)._groups

    def emit(e: ir.Emitter, x: ir.Tensor) -> ir.Tensor:
        return e.op("all_reduce", x, groups=groups or all_replicas(t.ir.replication_factor), op=op)

    return _collective(type, t, emit, t.meta_shape, writes=writes)


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: Group = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """The replica's chunk of the flattened reduction, which is padded with zeros to divide."""
    one_of("op", op, COLLECTIVE_REDUCTIONS)
    groups = _grouping(group)._groups
    meta_shape = t.shape if configure_output_for_replicated_tensor_sharding else ()

    def emit(e: ir.Emitter, x: ir.Tensor) -> ir.Tensor:
        return e.op("reduce_scatter", x, groups=groups, op=op)

    return _collective("ReplicatedReduceScatter", t, emit, meta_shape)


def replica_sharded_slice(t: Tensor, group: Group = None) -> Tensor:
    """The replica's chunk of its own flattened `t`, with `t`'s shape as its meta shape."""
    grouping = _grouping(group)

    def emit(e: ir.Emitter, x: ir.Tensor) -> ir.Tensor:
        padding = ((0, -x.size % grouping.group_size, 0),)
        flat = e.op("pad", e.reshape(x, (x.size,)), constant(0, x.dtype), padding=padding)
        return _own_part(e, flat, 0, grouping)

    return _collective("ReplicaShardedSlice", t, emit, t.shape)


def replicated_slice(t: Tensor, axis: int = 0, group: Group = None) -> Tensor:
    """The replica's equal part along `axis`. The axis is dropped if the part has length 1."""
    check_operands("ReplicatedSlice", [t])
    grouping, axis = _grouping(group), checked_axis(t.rank, axis)
    if t.shape[axis] % grouping.group_size:
        raise BadValue(f"Axis {axis} of {t} does not divide among {grouping.group_size} replicas.")
    part = with_entry(t.shape, axis, t.shape[axis] // grouping.group_size)

    def emit(e: ir.Emitter, x: ir.Tensor) -> ir.Tensor:
        kept = [size for each, size in enumerate(part) if (each, size) != (axis, 1)]
        return e.reshape(_own_part(e, x, axis, grouping), kept)

    def gradient(request: Any) -> list[Tensor]:
        return [replicated_all_gather(reshape(request.given[0], part), axis, grouping, "concat")]

    return _collective("ReplicatedSlice", t, emit, (), gradient)


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: Group = None, output_shape: str = "auto"
) -> Tensor:
    """The group's values: joined along `axis` ("concat"), stacked ("new_axis"), or as the tensor
    that they are shards of ("meta_shape"). "auto" is the last for a shard, and else the first.

    The gradient is the replica's own part, with no sum over replicas.
    """
    check_operands("ReplicatedAllGather", [t])
    one_of("output_shape", output_shape, ("auto", "concat", "new_axis", "meta_shape"))
    if output_shape == "auto":
        output_shape = "meta_shape" if t.meta_shape else "concat"
    if output_shape == "meta_shape" and not t.meta_shape:
        raise BadValue(f'{t} is no shard, so its output_shape cannot be "meta_shape".')
    grouping = _grouping(group)
    axis = checked_axis(max(t.rank, 1), axis) if output_shape == "concat" else 0

    def emit(e: ir.Emitter, x: ir.Tensor) -> ir.Tensor:
        rows = e.op("all_gather", x, groups=grouping._groups)
        if output_shape == "new_axis" or not (x.rank or t.meta_shape):
            return rows
        if output_shape == "meta_shape":
            flat, size = e.reshape(rows, (rows.size,)), int(np.prod(t.meta_shape))
            return e.reshape(e.slice_axis(flat, 0, 0, size), t.meta_shape)
        order = (*range(1, axis + 1), 0, *range(axis + 1, rows.rank))
        joined = with_entry(x.shape, axis, x.shape[axis] * grouping.group_size)
        return e.reshape(e.op("transpose", rows, permutation=order), joined)

    def gradient(request: Any) -> list[Tensor]:
        (dy,) = request.given
        if output_shape == "meta_shape":
            return [replica_sharded_slice(dy, grouping)]
        return [reshape(replicated_slice(dy, axis, grouping), t.shape)]

    return _collective("ReplicatedAllGather", t, emit, (), gradient)


def _grouping(group: Group) -> ReplicaGrouping:
    if not isinstance(group, ReplicaGrouping | None):
        raise BadType(f"A group is a ReplicaGrouping, not {group!r}. Use ir.replica_grouping.")
    if group is not None and not group.is_const:
        raise Unsupported(f"A collective needs groups with a constant stride, unlike {group}.")
    return group or get_ir().replica_grouping()


def _own_part(e: ir.Emitter, x: ir.Tensor, axis: int, grouping: ReplicaGrouping) -> ir.Tensor:
    length = x.shape[axis] // grouping.group_size
    starts_by_replica = constant(np.array(grouping._ranks) * length, np.int32)
    start = e.op("dynamic_slice", starts_by_replica, e.op("replica_index"), sizes=(1,))
    starts = [constant(0, np.int32)] * x.rank
    starts[axis] = e.reshape(start, ())
    return e.op("dynamic_slice", x, *starts, sizes=with_entry(x.shape, axis, length))


def _collective(
    type: str,
    t: Tensor,
    emit: Callable[..., ir.Tensor],
    meta_shape: tuple[int, ...],
    gradient: GradientRule | None = None,
    writes: dict[int, int] | None = None,
) -> Tensor:
    check_operands(type, [t])
    node = Leaf(type, [t], emitted(type, [t], emit), gradient, writes)
    with as_popart_errors():
        spec = TensorSpec(node.body().outputs[0].shape, t.dtype, meta_shape)
    return add_node(node, [spec])[0]


def all_reduce(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """The reduction of one tensor from each of `ipus`, on every one of them."""
    return _across_ipus(ts, ipus, op, forward=True, backward=True)


def all_reduce_identical_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """The tensors as they are. Their gradients are reduced."""
    return _across_ipus(ts, ipus, op, forward=False, backward=True)


def all_reduce_identical_grad_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """`all_reduce`, whose gradients pass as they are."""
    return _across_ipus(ts, ipus, op, forward=True, backward=False)


def _across_ipus(
    ts: Sequence[Tensor], ipus: Sequence[int] | None, op: Any, forward: bool, backward: bool
) -> list[Tensor]:
    ts = list(ts)
    one_of("op", op, COLLECTIVE_REDUCTIONS)
    check_in_graph(get_current_graph(), **{f"ts[{n}]": t for n, t in enumerate(ts)})
    if ipus is None and any(t._place is None for t in ts):
        raise BadValue("The IPUs of the tensors cannot be inferred. Name them as `ipus`.")
    homes = [t.ipu for t in ts] if ipus is None else list(ipus)
    if len(homes) != len(ts):
        raise BadValue(f"There are {len(ts)} tensors, but {len(homes)} IPUs.")
    if len({(t.shape, t.dtype) for t in ts}) != 1:
        raise popart_exception(f"all_reduce needs tensors of one shape and dtype, not {ts}.")

    def emit(e: ir.Emitter, *xs: ir.Tensor) -> Sequence[ir.Tensor]:
        return _reduced_on_each(e, xs, homes, op) if forward else xs

    def gradient(request: GradientRequest) -> list[Tensor]:
        if op not in ("add", "mean"):
            raise popart_exception(f"{request.node} has no gradient under op={op!r}.")
        given = [init(ts[0].shape, ts[0].dtype) if dy is None else dy for dy in request.given]
        return _across_ipus(given, homes, op, backward, forward)

    node = Leaf("AllReduce", ts, emitted("AllReduce", ts, emit), gradient)
    places = [Place(home, "compute") for home in homes]
    for t, place in zip(ts, places, strict=True):
        node.add_result(t.spec, node.result_name, place)
    node.add_to_graph(places)
    return list(node.outputs)


def _reduced_on_each(
    e: ir.Emitter, xs: Sequence[ir.Tensor], homes: Sequence[int], op: str
) -> list[ir.Tensor]:
    def moved(x: ir.Tensor, source: int, destination: int) -> ir.Tensor:
        with e.like(ipu=source):
            same = source == destination
            return x if same else e.op("ipu_copy", x, source=source, destination=destination)

    parts = [moved(x, home, homes[0]) for x, home in zip(xs, homes, strict=True)]
    with e.like(ipu=homes[0]):
        if op == "square_add":
            parts = [e.op("square", x) for x in parts]
        kind = "add" if op in ("mean", "square_add") else op
        total = functools.reduce(functools.partial(e.op, kind), parts)
        if op == "mean":
            total = e.op("div", total, constant(len(parts), total.dtype))
    return [moved(total, homes[0], home) for home in homes]
