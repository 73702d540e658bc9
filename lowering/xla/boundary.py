"""Values as the host has them, and as the devices of a partitioned program take and give them.

The host's values are always whole. That is why a checkpoint restores under any other split.
"""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ipusim.ir.graph import Shape
from ipusim.ir.mesh import REPLICAS
from ipusim.ir.ports import Port
from ipusim.ir.program import Program
from ipusim.lowering.xla.devices import settled_devices

Values = dict[str, Any]


def with_rows(program: Program, given: Mapping[str, Any]) -> Values:
    """`given`, with the runs of rows that the program takes in place of some values."""
    values, has_replicas = dict(given), dict(program.mesh or [(REPLICAS, program.replicas)])
    for name, port in program.ports.items():
        if port.rows_of and (whole := port.rows_of[0]) in given:
            _, shape, start, stop = port.rows_of
            copies = has_replicas.get(REPLICAS, 1) if port.per_replica else 1
            rows = jnp.reshape(given[whole], (copies, _slots(given[whole], copies, shape), *shape))
            values[name] = rows[:, :, start:stop]
            values.pop(whole, None)
    return values


def without_rows(program: Program, values: Values, given: Mapping[str, Any]) -> Values:
    """The inverse of `with_rows`, for results."""
    joined: Values = {}
    runs: dict[tuple[str, Shape], dict[int, Array]] = {}
    for name, x in values.items():
        if rows_of := program.port(name).rows_of:
            runs.setdefault(rows_of[:2], {})[rows_of[2]] = x
        else:
            joined[name] = x
    for (name, shape), parts in runs.items():
        whole = jnp.concatenate([parts[start] for start in sorted(parts)], -len(shape))
        joined[name] = whole.reshape(np.shape(given[name])) if name in given else whole
    return joined


class MeshValues:
    """Within, a value has an axis for each of the mesh's, of length 1 if the devices along it
    agree, then one of slots, and then its own."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._names, self._sizes = zip(*{REPLICAS: 1, **dict(program.mesh)}.items(), strict=True)

    @property
    def flat_program(self) -> Program:
        """The same program, for replicas that are each given their own values."""
        flat = copy.copy(self._program)
        flat.mesh = ()
        flat.ports = {
            name: dataclasses.replace(port, per_replica=_is_separate(port), shard_of=None)
            for name, port in self._program.ports.items()
        }
        return flat

    def dealt(self, name: str, x: Any) -> Any:
        port, rank = self._program.port(name), len(self._sizes)
        if not _is_separate(port):
            return x
        copies = self._sizes[0] if port.per_replica else 1
        shape = port.whole or port.shard_of or ()
        x = jnp.reshape(x, (copies, *[1] * (rank - 1), _slots(x, copies, shape), *shape))
        for axis, position, groups in port.splits:
            x = _cut(x, self._names.index(axis), self._size(axis), rank + 1 + position, groups)
        if port.shard_of is not None:
            flat, count = x.reshape(*x.shape[:rank], -1), self._sizes[0]
            flat = jnp.pad(flat, [(0, 0)] * rank + [(0, -flat.shape[-1] % count)], "edge")
            x = _cut(flat, 0, count, rank, 1)
        x = jnp.broadcast_to(x, (*self._sizes, *x.shape[rank:]))
        return x.reshape(self._program.replicas, *x.shape[rank:])

    def state(self, name: str, x: Array) -> Array:
        """The inverse of `dealt`, in any shape of the right size."""
        port, rank = self._program.port(name), len(self._sizes)
        if not _is_separate(port):
            return x
        x = x.reshape(*self._sizes, *x.shape[1:])
        if port.shard_of is not None:
            flat = _joined(x, 0, rank, 1)[..., : math.prod(port.shard_of)]
            x = flat.reshape(*flat.shape[:rank], *port.shard_of)
        x = self._whole(x, port)
        return x if port.per_replica else x[0]

    def output(self, name: str, x: Array) -> Array:
        x = self._whole(x.reshape(*self._sizes, *x.shape[1:]), self._program.port(name))
        return jnp.broadcast_to(x, (self._sizes[0], *x.shape[1:])) if self._sizes[0] > 1 else x[0]

    def _whole(self, x: Array, port: Port) -> Array:
        """With the axis of the replicas alone left of the mesh's."""
        if len(devices := settled_devices()) == self._program.replicas:
            x = self._without_copies(x, port, devices)
        for axis, position, groups in reversed(port.splits):
            x = _joined(
                x, self._names.index(axis), x.ndim - len(port.whole or ()) + position, groups
            )
        return x[(slice(None), *[0] * (len(self._sizes) - 1))]

    def _without_copies(self, x: Array, port: Port, devices: Sequence[Any]) -> Array:
        """Each device keeps its own. XLA would send all of them the first, if that were sliced."""
        if x.shape[0] != self._sizes[0] or not jax.sharding.get_abstract_mesh().empty:
            return x
        mesh, kept = Mesh(np.reshape(devices, self._sizes), self._names), {REPLICAS}
        kept.update(axis for axis, _, _ in port.splits)
        after = jax.P(*(name if name in kept else None for name in self._names))
        return jax.shard_map(
            lambda x: x, mesh=mesh, in_specs=jax.P(*self._names), out_specs=after, check_vma=False
        )(x)

    def _size(self, axis: str) -> int:
        return self._sizes[self._names.index(axis)]


def _slots(x: Any, copies: int, shape: Shape) -> int:
    return np.size(x) // (copies * math.prod(shape)) if math.prod(shape) else 1


def _is_separate(port: Port) -> bool:
    return port.per_replica or bool(port.splits) or port.shard_of is not None


def _cut(x: Array, to: int, count: int, axis: int, groups: int) -> Array:
    """Deal `axis` out along the axis `to`, which has length 1."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    parts = x.reshape(*before, groups, count, x.shape[axis] // (groups * count), *after)
    parts = jnp.swapaxes(parts, to, axis + 1)
    return parts.reshape(*parts.shape[:axis], x.shape[axis] // count, *after)


def _joined(x: Array, source: int, axis: int, groups: int) -> Array:
    """The inverse of `_cut`."""
    count, length, after = x.shape[source], x.shape[axis], x.shape[axis + 1 :]
    parts = x.reshape(*x.shape[:axis], groups, 1, length // groups, *after)
    parts = jnp.swapaxes(parts, source, axis + 1)
    return parts.reshape(*parts.shape[:axis], length * count, *after)
