"""Moves variables between their host copies and the runner."""

import math
from collections.abc import Sequence

import numpy as np

from ipusim._core.runner import Runner, checked_array
from ipusim._graphcore.errors import BadState, BadValue, popart_exception
from ipusim.popxl._variables import Variable
from ipusim.popxl.utils import _to_device, _to_host


class Weights:
    """On the device every variable has a row for each replica, since replicas may diverge."""

    def __init__(self, runner: Runner, variables: Sequence[Variable], replicas: int) -> None:
        self._runner, self._replicas = runner, replicas
        self._every_replica: dict[Variable, np.ndarray] = {}
        for name, spec in runner.variables.items():
            runner.write(name, np.zeros(*spec))
        self._by_store: dict[str, list[Variable]] = {}
        for variable in variables:
            _check(variable, replicas)
            if (store := _store(variable)) in runner.variables:
                self._by_store.setdefault(store, []).append(variable)

    def upload(self) -> None:
        for store, variables in self._by_store.items():
            if (on_chip := variables[0]._on_chip) is not None:
                leading = (self._replicas,) if self._replicas > 1 else ()
                contents = _dealt(variables[0]).reshape(leading + on_chip.shape)
            else:
                contents = self._runner.read(store)  # other slots keep what they hold
                for variable in variables:
                    self._rows(contents, variable)[...] = _dealt(variable)
            self._runner.write(store, checked_array(store, contents, self._runner.variables[store]))
        self._every_replica.clear()
        self.mark(in_sync=True)

    def download(self) -> None:
        for store, variables in self._by_store.items():
            contents = self._runner.read(store)
            for variable in variables:
                self._receive(variable, _joined(variable, self._rows(contents, variable)))

    def mark(self, in_sync: bool) -> None:
        for variables in self._by_store.values():
            for variable in variables:
                variable._in_sync = in_sync

    def every_replica(self, variable: Variable) -> np.ndarray:
        """What each replica held at the last download, or was last sent."""
        if variable in self._every_replica:
            return self._every_replica[variable].copy()
        return _by_group(variable)[variable.replica_grouping.assignment]

    def forget(self, variable: Variable) -> None:
        self._every_replica.pop(variable, None)

    def _receive(self, variable: Variable, rows: np.ndarray) -> None:
        host, rows = variable._data, _to_host(rows, variable.dtype)
        if not host.flags.writeable:
            raise BadState(
                f"{variable} is a read-only memory map, so its weights cannot be copied to the "
                "host. Open it for writing, or pass weights_to_host_on_exit=False."
            )
        firsts = [members[0] for members in variable.replica_grouping._groups]
        host[...] = rows[firsts].reshape(host.shape)
        if isinstance(host, np.memmap):
            host.flush()
        if variable.retrieval_mode == "all_replicas":
            self._every_replica[variable] = rows
        variable._in_sync = True

    def _rows(self, contents: np.ndarray, variable: Variable) -> np.ndarray:
        """The part of a store that is the variable's, as a view with a flat row a replica."""
        if variable._remote is None or variable._resident_shard is not None:
            return contents.reshape(self._replicas, contents.size // self._replicas)
        buffer, offset = variable._remote
        return contents.reshape(self._replicas, buffer.entries, -1)[:, offset]


def _store(variable: Variable) -> str:
    if variable._remote and variable._on_chip is None:
        return variable._remote[0]._buffer().name
    return (variable if variable._resident_shard is None else variable._resident_shard).id


def _check(variable: Variable, replicas: int) -> None:
    if len(variable.replica_grouping.assignment) != replicas:
        raise popart_exception(
            f"{variable} is grouped for another number of replicas than {replicas}. "
            "Set ir.replication_factor before making groupings."
        )
    if variable._remote is None:
        return
    buffer, offset = variable._remote
    if not 0 <= offset < buffer.entries:
        raise popart_exception(f"{variable} lies at the offset {offset}, outside {buffer}.")
    flat = (math.ceil(variable.nelms / variable._shards),)
    shapes = [flat, variable.shape] if buffer.meta_shape else [variable.shape]
    found, *allowed = ([n for n in shape if n != 1] for shape in (buffer.tensor_shape, *shapes))
    if (
        found not in allowed[: 1 if variable._shards > 1 else 2]
        or variable.dtype is not buffer.tensor_dtype
    ):
        shards = f", in {variable._shards} shards," if variable._shards > 1 else ""
        raise BadValue(f"{variable}{shards} does not match the slots of {buffer}.")


def _by_group(variable: Variable) -> np.ndarray:
    return np.asarray(variable._data).reshape(variable.replica_grouping.num_groups, *variable.shape)


def _dealt(variable: Variable) -> np.ndarray:
    """Each replica's flat value or shard."""
    grouping, shards = variable.replica_grouping, variable._shards
    flat = _to_device(_by_group(variable), variable.name).reshape(
        grouping.num_groups, variable.nelms
    )
    padded = np.zeros((len(flat), shards * math.ceil(variable.nelms / shards)), flat.dtype)
    padded[:, : variable.nelms] = flat
    parts = padded.reshape(len(flat), shards, padded.shape[1] // shards)
    return parts[grouping.assignment, np.array(grouping._ranks) % shards]


def _joined(variable: Variable, rows: np.ndarray) -> np.ndarray:
    """Each replica's whole value, from its own shard and those of its neighbours in the group."""
    grouping, shards = variable.replica_grouping, variable._shards
    if shards > 1:
        circles = np.reshape(grouping._groups, (-1, shards))
        circle_of = np.argsort(circles.ravel()) // shards
        rows = rows[circles].reshape(len(circles), -1)[circle_of, : variable.nelms]
    return rows.reshape(len(rows), *variable.shape)
