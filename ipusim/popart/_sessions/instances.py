"""Distributed replicas: each of `ipusim.hosts` runs a session, and feeds its own replicas."""

from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from ipusim import hosts
from ipusim._graphcore.errors import popart_exception
from ipusim._graphcore.session_options import SessionOptions


class Instance:
    def __init__(self, given: SessionOptions) -> None:
        self.total, self.local = given.getGlobalReplicationFactor(), given._local_replicas()
        self.is_alone = self.total == self.local
        self._first = 0 if self.is_alone else given.globalReplicaOffset
        if self.is_alone:
            return
        if hosts.count() * self.local != self.total:
            raise popart_exception(
                f"{self.total} replicas, at {self.local} an instance, cannot run on "
                f"{hosts.count()} hosts. Call ipusim.hosts.join in a process for each instance, or "
                "give one session all the replicas."
            )
        if self._first != (offset := hosts.replica_offset(self.total)):
            raise popart_exception(f"Host {hosts.index()} needs globalReplicaOffset = {offset}.")

    def among_all(self, rows: np.ndarray) -> np.ndarray:
        """Rows by slot and local replica, with zeros for other hosts, which read their own."""
        after = self.total - self.local - self._first
        slots = rows.reshape(-1, self.local, *rows.shape[1:])
        return np.pad(slots, [(0, 0), (self._first, after), *[(0, 0)] * (rows.ndim - 1)])

    def own(self, slots: np.ndarray) -> np.ndarray:
        return slots[:, self._first : self._first + self.local]

    def from_root(self, tree: Any, root: int = 0) -> Any:
        count = self.total // self.local
        if not 0 <= root < count:
            raise popart_exception(f"There is no instance of rank {root} among {count}.")
        if self.is_alone:
            return tree
        return multihost_utils.broadcast_one_to_all(tree, hosts.index() == root)
