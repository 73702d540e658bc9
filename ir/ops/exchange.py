"""Ops that move data off a tile set: to the host, streaming memory, other IPUs and replicas.

Copies and collectives take any number of operands, so that several can merge into one exchange.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from ipusim.ir.graph import Op, Spec, Trait
from ipusim.ir.ops.registry import Combining, define, require
from ipusim.ir.ports import Buffer

COLLECTIVE_REDUCTIONS = ("add", "mean", "mul", "min", "max", "and", "or", "square_add")
ROUNDED_MEAN = "rounded_mean"  # of integers, half to even, and exact if they are all equal
Groups = tuple[tuple[int, ...], ...]  # the replicas of each group, in order of rank


class Transfer(Op):
    """A load or a store. One of a remote buffer takes the slot as its first operand."""

    buffer: Buffer
    merged: int | None = None  # transfers with the same label share one exchange
    overlapped: bool = False  # it runs on the IO tiles while the compute tiles work

    is_store = False

    @property
    def resources(self) -> frozenset[Hashable]:
        return frozenset([self.buffer])

    def _results(self, slots: Sequence[Spec], stored: Spec | None = None) -> Sequence[Spec]:
        buffer = self.buffer
        is_index = all(slot.shape == () and slot.dtype.kind in "iu" for slot in slots)
        require(is_index, "the slot is an integer scalar")
        require(stored in (None, buffer.spec), f"{buffer.name} holds {buffer.spec}")
        return [] if stored else [buffer.spec]


@define("host_load", Trait.EXCHANGE, Trait.EFFECT)
class HostLoad(Transfer):
    def infer(self) -> Sequence[Spec]:
        return self._results([])


@define("host_store", Trait.EXCHANGE, Trait.EFFECT)
class HostStore(Transfer):
    is_store = True

    def infer(self, x: Spec) -> Sequence[Spec]:
        return self._results([], x)


@define("remote_load", Trait.EXCHANGE)  # which keeps its order, but may go if nothing reads it
class RemoteLoad(Transfer):
    def infer(self, slot: Spec) -> Sequence[Spec]:
        return self._results([slot])


@define("remote_store", Trait.EXCHANGE, Trait.EFFECT)
class RemoteStore(Transfer):
    is_store = True

    def infer(self, slot: Spec, x: Spec) -> Sequence[Spec]:
        return self._results([slot], x)


@define("ipu_copy", Trait.EXCHANGE, Trait.UNCHANGED)
class IpuCopy(Op):
    source: int
    destination: int

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return operands


@define("tile_copy", Trait.EXCHANGE, Trait.UNCHANGED)
class TileCopy(Op):
    destination: str

    @property
    def source(self) -> str:
        return "io" if self.destination == "compute" else "compute"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require(self.destination in ("compute", "io"), 'the destination is "compute" or "io"')
        return operands


def all_replicas(count: int) -> Groups:
    return (tuple(range(count)),)


@define("replica_index", Trait.COLLECTIVE)
class ReplicaIndex(Op):
    def infer(self) -> Spec:
        return Spec((), np.dtype(np.int32))


class Grouped(Op):
    """A collective within each group of replicas."""

    groups: Groups

    @property
    def group_size(self) -> int:
        members = sorted(replica for group in self.groups for replica in group)
        require(members == list(range(len(members))), "each replica must be in exactly one group")
        require(len(set(map(len, self.groups))) == 1, "the groups must be of one size")
        return len(self.groups[0])


class GroupReduction(Grouped, Combining):
    op: str = "add"

    def _checked_size(self) -> int:
        known = (*COLLECTIVE_REDUCTIONS, ROUNDED_MEAN)
        require(self.op in known, f"op must be one of {known}")
        return self.group_size


@define("all_reduce", Trait.COLLECTIVE)
class AllReduce(GroupReduction):
    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self._checked_size()
        return operands

    def overwritable(self) -> list[tuple[int, int]]:
        return [(i, i) for i in range(len(self.inputs))]


@define("reduce_scatter", Trait.COLLECTIVE)
class ReduceScatter(GroupReduction):
    """Each replica's part of the flattened reduction, which is padded with zeros to divide."""

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        size = self._checked_size()
        return [Spec((-(-math.prod(x.shape) // size),), x.dtype) for x in operands]


@define("all_gather", Trait.COLLECTIVE)
class AllGather(Grouped):
    """The group's values, stacked along a new leading axis."""

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [Spec((self.group_size, *x.shape), x.dtype) for x in operands]


@define("all_to_all", Trait.COLLECTIVE)
class AllToAll(Grouped):
    """Row j on the group's i-th replica becomes row i on its j-th."""

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        size = self.group_size
        require(all(x.shape[:1] == (size,) for x in operands), f"operands need {size} rows")
        return operands


@define("permute", Trait.COLLECTIVE)
class Permute(Op):
    """Sends along (source, destination) pairs. A replica that is sent nothing gets zeros."""

    pairs: tuple[tuple[int, int], ...]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        for ends in zip(*self.pairs, strict=True):
            require(len(set(ends)) == len(ends), "no replica may send or receive twice")
        return operands
