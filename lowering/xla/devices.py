"""Which JAX devices the replicas of a program run on."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ipusim.ir.errors import Error
from ipusim.lowering.xla import compat, heartbeat
from ipusim.lowering.xla.collectives import DEVICE_AXIS

TILE_AXIS = "tiles"
# Two runs that each hold some of the devices' threads would wait for each other.
_ONE_AT_A_TIME = threading.RLock()


class _Chosen(threading.local):
    devices: Sequence[Any] = ()
    tiles: Mesh | None = None


_chosen = _Chosen()


@contextlib.contextmanager
def running_on(devices: Sequence[Any]) -> Iterator[None]:
    """For a program whose devices are settled. It has to use all of them, in order, or just one."""
    before, _chosen.devices = _chosen.devices, devices
    try:
        yield
    finally:
        _chosen.devices = before


def settled_devices() -> Sequence[Any]:
    return _chosen.devices


@contextlib.contextmanager
def sharing_tiles(replicas: int) -> Iterator[Mesh | None]:
    """A mesh of replicas by tiles, if the replicas leave devices over for their tiles."""
    devices = settled_devices() or jax.local_devices()
    rows = math.gcd(replicas, len(devices))
    if (
        rows == len(devices)
        or jax.process_count() > 1
        or not jax.sharding.get_abstract_mesh().empty
    ):
        yield None
        return
    mesh = Mesh(np.reshape(devices, (rows, -1)), (DEVICE_AXIS, TILE_AXIS))
    before, _chosen.tiles = _chosen.tiles, mesh
    try:
        with running_on(devices):  # so the replicas are folded, and XLA spreads that axis
            yield mesh
    finally:
        _chosen.tiles = before


def axis_of_folded_replicas() -> str | None:
    return DEVICE_AXIS if _chosen.tiles and _chosen.tiles.shape[DEVICE_AXIS] > 1 else None


def replica_mesh(replicas: int) -> Mesh:
    """The most devices that share the replicas evenly, with as many on each host."""
    if settled := settled_devices():
        return Mesh(np.array(settled[:1] if replicas % len(settled) else settled), (DEVICE_AXIS,))
    hosts = jax.process_count()
    if replicas % hosts:
        raise Error(
            f"{replicas} replicas do not divide among {hosts} hosts. `replicas` counts those of "
            f"all hosts together, so use a multiple of {hosts}."
        )
    by_host = [jax.local_devices(process_index=host) for host in range(hosts)]
    available = min(map(len, by_host))
    used = max(n for n in range(1, available + 1) if (replicas // hosts) % n == 0)
    return Mesh(np.array([d for devices in by_host for d in devices[:used]]), (DEVICE_AXIS,))


def serialised(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made safe to run on several devices. It waits for its results, since JAX 0.10
    deadlocks on the CPU once some 32 runs with collectives are queued."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _ONE_AT_A_TIME:
            return run(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            results = function(*args, **kwargs)
        except ValueError as error:
            if "incompatible devices" not in str(error):
                raise
            # An argument lies on other devices, such as those of another number of replicas.
            args, kwargs = jax.tree.map(_uncommitted, (args, kwargs))
            results = function(*args, **kwargs)
        return jax.block_until_ready(results) if jax.device_count() > 1 else results

    def call_with_hosts(*args: Any, **kwargs: Any) -> Any:
        if jax.process_count() == 1 or any(map(compat.is_tracer, jax.tree.leaves((args, kwargs)))):
            return call(*args, **kwargs)
        return heartbeat.watched(lambda: call(*args, **kwargs))

    return call_with_hosts


def _uncommitted(x: Any) -> Any:
    is_placed = isinstance(x, jax.Array) and not compat.is_tracer(x) and x.committed
    return jax.device_get(x) if is_placed else x


def on_replicas(tree: Any, replicas: int, is_separate: bool = False) -> Any:
    """`tree` on the devices of the replicas, as a run leaves it, so that the second run is
    compiled for the same placement as the first. If it `is_separate`, each has a row of it."""
    mesh = replica_mesh(replicas) if replicas > 1 else None
    if mesh is None or mesh.size == 1:
        return jax.device_put(tree)
    axes = [DEVICE_AXIS] if is_separate and jax.process_count() == 1 else []
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


def replicated(tree: Any, replicas: int) -> Any:
    """`on_replicas`, for a tree that may stay as it is where there is one device."""
    return tree if replica_mesh(replicas).size == 1 else on_replicas(tree, replicas)


def on_every_device(tree: Any, mesh: Mesh) -> Any:
    """Inside a jitted function: `tree`, gathered so that every device and host can read it."""
    if mesh.size == 1 or not jax.sharding.get_abstract_mesh().empty:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))
