"""Ops that move data off a tile set: to the host, streaming memory, other IPUs and replicas.

Copies and collectives take any number of operands, so that several can merge into one exchange.
"""

import math
from collections.abc import Sequence

import numpy as np

from ipusim.ir.graph import Spec
from ipusim.ir.ops.registry import Family, define, require
from ipusim.ir.program import Buffer

COLLECTIVE_REDUCTIONS = ("add", "mean", "mul", "min", "max", "and", "or", "square_add")
Groups = tuple[tuple[int, ...], ...]  # the replicas of each group, in order of rank


def _require_slot(x: Spec, buffer: Buffer) -> None:
    require(x == buffer.spec, f"{buffer.name} holds {buffer.spec}")


def _require_index(index: Spec) -> None:
    require(index.shape == () and index.dtype.kind in "iu", "the slot is an integer scalar")


# Transfers with the same `merged` label share one exchange. One that is `overlapped` runs on
# the IO tiles while the compute tiles work.


@define("host_load", Family.EXCHANGE)
def _host_load(*, buffer: Buffer, merged: int | None = None, overlapped: bool = False) -> Spec:
    return buffer.spec


@define("host_store", Family.EXCHANGE)
def _host_store(
    x: Spec, *, buffer: Buffer, merged: int | None = None, overlapped: bool = False
) -> Sequence[Spec]:
    _require_slot(x, buffer)
    return []


@define("remote_load", Family.EXCHANGE)
def _remote_load(
    slot: Spec, *, buffer: Buffer, merged: int | None = None, overlapped: bool = False
) -> Spec:
    _require_index(slot)
    return buffer.spec


@define("remote_store", Family.EXCHANGE)
def _remote_store(
    slot: Spec, x: Spec, *, buffer: Buffer, merged: int | None = None, overlapped: bool = False
) -> Sequence[Spec]:
    _require_index(slot)
    _require_slot(x, buffer)
    return []


@define("ipu_copy", Family.EXCHANGE)
def _ipu_copy(*operands: Spec, source: int, destination: int) -> Sequence[Spec]:
    return operands


@define("tile_copy", Family.EXCHANGE)
def _tile_copy(*operands: Spec, destination: str) -> Sequence[Spec]:
    require(destination in ("compute", "io"), 'the destination is "compute" or "io"')
    return operands


def all_replicas(count: int) -> Groups:
    return (tuple(range(count)),)


def _group_size(groups: Groups) -> int:
    members = sorted(replica for group in groups for replica in group)
    require(members == list(range(len(members))), "each replica must be in exactly one group")
    require(len(set(map(len, groups))) == 1, "the groups must be of one size")
    return len(groups[0])


@define("replica_index", Family.COLLECTIVE)
def _replica_index() -> Spec:
    return Spec((), np.dtype(np.int32))


@define("all_reduce", Family.COLLECTIVE)
def _all_reduce(*operands: Spec, groups: Groups, op: str = "add") -> Sequence[Spec]:
    require(op in COLLECTIVE_REDUCTIONS, f"op must be one of {COLLECTIVE_REDUCTIONS}")
    _group_size(groups)
    return operands


@define("reduce_scatter", Family.COLLECTIVE)
def _reduce_scatter(*operands: Spec, groups: Groups, op: str = "add") -> Sequence[Spec]:
    """Each replica's part of the flattened reduction, which is padded with zeros to divide."""
    require(op in COLLECTIVE_REDUCTIONS, f"op must be one of {COLLECTIVE_REDUCTIONS}")
    size = _group_size(groups)
    return [Spec((-(-math.prod(x.shape) // size),), x.dtype) for x in operands]


@define("all_gather", Family.COLLECTIVE)
def _all_gather(*operands: Spec, groups: Groups) -> Sequence[Spec]:
    """The group's values, stacked along a new leading axis."""
    return [Spec((_group_size(groups), *x.shape), x.dtype) for x in operands]


@define("all_to_all", Family.COLLECTIVE)
def _all_to_all(*operands: Spec, groups: Groups) -> Sequence[Spec]:
    """Row j on the group's i-th replica becomes row i on its j-th."""
    size = _group_size(groups)
    require(all(x.shape[:1] == (size,) for x in operands), f"operands need {size} rows")
    return operands


@define("permute", Family.COLLECTIVE)
def _permute(*operands: Spec, pairs: tuple[tuple[int, int], ...]) -> Sequence[Spec]:
    """Sends along (source, destination) pairs. A replica that is sent nothing gets zeros."""
    for ends in zip(*pairs, strict=True):
        require(len(set(ends)) == len(ends), "no replica may send or receive twice")
    return operands
