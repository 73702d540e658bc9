"""The machines that run the emulator: their CPU devices, and several hosts as one."""

import warnings

import jax

from ipusim.ir.errors import Error, IpusimWarning
from ipusim.lowering.xla import heartbeat

__all__ = ["count", "index", "join", "replica_offset", "use_cpu_devices"]

_JOINING_SECONDS = 120
_MAX_DEVICES = 2**14  # each has a thread


def use_cpu_devices(number: int) -> None:
    """Have JAX split the CPU into `number` devices for replicas. Call this before JAX computes."""
    if not isinstance(number, int) or number < 1:
        raise Error(f"The number of devices is a positive integer, not {number!r}.")
    if number > _MAX_DEVICES:
        raise Error(
            f"{number:,} devices are past the limit of {_MAX_DEVICES:,}. Ask for one a core: "
            "replicas fold onto the devices that exist."
        )
    try:
        jax.config.update("jax_num_cpu_devices", number)
    except RuntimeError:
        if len(jax.local_devices(backend="cpu")) != number:
            raise Error(
                "JAX has already started, so its devices are fixed. Call use_cpu_devices first "
                "thing, or go on as you are: replicas fold onto the devices that exist."
            ) from None


def join(
    coordinator: str, count: int, index: int, *, timeout: int = heartbeat.DEFAULT_PATIENCE
) -> None:
    """Make this process host `index` of `count`. Call this before JAX computes.

    `coordinator` is the "address:port" at which host 0 listens. `Options.replicas` then counts
    the replicas of all hosts, and each host passes the same global batch. If a host dies, a step on
    the others raises an `ipusim.Error` within about `timeout` seconds. If it is host 0, or a host
    fails to come within two minutes, JAX ends the other processes with a message of its own.
    """
    if not 0 <= index < count:
        raise Error(f"Host {index} is not one of {count}. Number them from 0 to {count - 1}.")
    if (jax.config.values["jax_platforms"] or "").startswith("ipu"):
        message = "The ipu devices do not span hosts, so only ipusim's own functions are emulated."
        warnings.warn(message, IpusimWarning, stacklevel=2)
        jax.config.update("jax_platforms", "cpu,ipu")
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            coordinator_bind_address=coordinator,  # JAX would listen on every interface
            cluster_detection_method="deactivate",
            initialization_timeout=max(timeout, _JOINING_SECONDS),
            heartbeat_timeout_seconds=4 * timeout,
            shutdown_timeout_seconds=4 * timeout,
        )
    except (RuntimeError, ValueError) as error:
        raise Error(f"Host {index} could not join {coordinator}: {error}") from error
    heartbeat.start(index, timeout)


def count() -> int:
    return jax.process_count()


def index() -> int:
    return jax.process_index()


def replica_offset(replicas: int) -> int:
    """The number of this host's first replica, of `replicas` on all hosts."""
    return replicas // count() * index()
