"""Which JAX devices the replicas of a program run on."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ipusim.ir.errors import Error
from ipusim.lowering.xla.collectives import DEVICE_AXIS


def replica_mesh(replicas: int) -> Mesh:
    """The most devices that share the replicas evenly, with as many on each host."""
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
    """`function`, waiting for its results. JAX 0.10 deadlocks on the CPU once some 32 runs with
    collectives are queued."""
    if jax.device_count() == 1:
        return function
    return lambda *args, **kwargs: jax.block_until_ready(function(*args, **kwargs))


def replicated(tree: Any, replicas: int) -> Any:
    """`tree` on every device of the replicas, as a run leaves it, so that the second run is
    compiled for the same placement as the first."""
    mesh = replica_mesh(replicas)
    return tree if mesh.size == 1 else jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))
