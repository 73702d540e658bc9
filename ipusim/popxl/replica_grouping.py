"""Divisions of the replicas into groups of one size."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from ipusim._graphcore.errors import BadState, BadType, BadValue, Unsupported
from ipusim.ir.ops.exchange import Groups

__all__ = ["ReplicaGrouping"]


class ReplicaGrouping:
    """Which replicas share a variable's value, or take part in a collective together."""

    _ir_id: int
    _assignment: tuple[int, ...]
    _groups: Groups

    def __init__(self) -> None:
        raise BadState("A ReplicaGrouping cannot be constructed. Use ir.replica_grouping.")

    @classmethod
    def _evenly_spaced(
        cls, ir_id: int, replicas: int, stride: int, size: int | None
    ) -> ReplicaGrouping:
        if not 1 <= stride <= replicas or replicas % stride:
            raise BadValue(f"The stride {stride} must divide the {replicas} replicas.")
        size = replicas // stride if size is None else size
        if size < 1 or replicas % (stride * size):
            raise BadValue(
                f"The group_size {size} times the stride {stride} must divide the "
                f"{replicas} replicas."
            )
        return cls._from_assignment(ir_id, _spaced(replicas, stride, size))

    @classmethod
    def _from_assignment(cls, ir_id: int, labels: Sequence[int]) -> ReplicaGrouping:
        sizes = Counter(labels)
        if list(sizes) != list(range(len(sizes))):
            raise BadValue(f"The groups in {list(labels)} must first appear as 0, 1, 2 and so on.")
        if len(set(sizes.values())) > 1:
            raise BadValue(f"The groups in {list(labels)} must be of one size.")
        self = object.__new__(cls)
        self._ir_id, self._assignment = ir_id, tuple(labels)
        self._groups = tuple(tuple(r for r, g in enumerate(labels) if g == k) for k in sizes)
        return self

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._assignment)

    @property
    def group_size(self) -> int:
        return len(self._groups[0])

    @property
    def num_groups(self) -> int:
        return len(self._groups)

    @property
    def is_const(self) -> bool:
        """Whether a stride and a size describe it."""
        return self._assignment == _spaced(len(self._assignment), self._first_gap, self.group_size)

    @property
    def stride(self) -> int:
        if not self.is_const:
            raise Unsupported(f"The groups {self.assignment} have no constant stride.")
        return self._first_gap

    @property
    def const_rg(self) -> ReplicaGrouping:
        """The largest evenly spaced groups, at these groups' least gap, that lie within them."""
        count = len(self._assignment)
        gaps = (b - a for group in self._groups for a, b in itertools.pairwise(group))
        least = min(gaps, default=1)
        candidates = (
            _spaced(count, stride, size)
            for size in range(self.group_size, 0, -1)
            for stride in [least if size > 1 else 1]
            if count % (stride * size) == 0
        )
        finer = next(
            labels
            for labels in candidates
            if len(set(zip(labels, self._assignment, strict=True))) == len(set(labels))
        )
        return self._from_assignment(self._ir_id, finer)

    @property
    def to_device_map(self) -> list[int]:
        """For each group of `const_rg`, the group that it lies in."""
        return [self._assignment[members[0]] for members in self.const_rg._groups]

    @property
    def to_host_map(self) -> list[int]:
        """For each group, the first group of `const_rg` that lies in it."""
        finer = self.const_rg._assignment
        return [finer[members[0]] for members in self._groups]

    def transpose(self) -> ReplicaGrouping:
        """The grouping whose group k holds the k-th member of each of these."""
        return self._from_assignment(self._ir_id, self._ranks)

    @property
    def _pb_replica_grouping(self) -> ReplicaGrouping:
        return self

    @property
    def _ranks(self) -> list[int]:
        """The position of each replica in its group."""
        return [self._groups[group].index(r) for r, group in enumerate(self._assignment)]

    @property
    def _first_gap(self) -> int:
        return self._groups[0][1] if self.group_size > 1 else 1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise BadType(f"A ReplicaGrouping cannot be compared with {type(other).__name__}.")
        return self._ir_id == other._ir_id and self._assignment == other._assignment

    def __hash__(self) -> int:
        return hash((self._ir_id, self._assignment))

    def __repr__(self) -> str:
        spacing = f"stride={self.stride}" if self.is_const else f"assignment={self.assignment}"
        return (
            f"ReplicaGrouping(num_replicas={len(self._assignment)}, {spacing}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )


def _spaced(replicas: int, stride: int, size: int) -> tuple[int, ...]:
    return tuple(r // (stride * size) * stride + r % stride for r in range(replicas))
