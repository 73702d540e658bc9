"""The "ipu" backend: a second client of the CPU, with a device for each IPU."""

import dataclasses
import enum
import os
from typing import Any

import jax

from ipusim._core import runs
from ipusim._frontends.jax.platform import hook
from ipusim.ir.errors import Error
from ipusim.lowering.xla import compat

NAME = "ipu"
_is_registered = False


class IpuTargetType(enum.Enum):
    """What a device says that it is. Both kinds are emulated in the same way."""

    IPU = enum.auto()
    IPU_MODEL = enum.auto()


def register() -> None:
    """Make `jax.devices("ipu")` work. They are the default only if `jax_platforms` says so."""
    global _is_registered
    if not _is_registered:
        _is_registered = True
        hook.install()  # now, since it may be the lowering of a program that starts the backends
        compat.add_backend(NAME, _start)


def has_started() -> bool:
    return bool(hook.emulated_clients)


def _start() -> Any:
    """JAX only logs what a plugin raises, but shows an error from here."""
    run = runs.start()
    if tiles := count("JAX_IPU_MODEL_NUM_TILES"):
        run.target = dataclasses.replace(run.target, tiles=tiles)
    client = compat.cpu_client(_device_count() or run.target.ipus)
    hook.emulated_clients.append(client)
    facts = {
        "platform": NAME,
        "num_tiles": run.target.tiles,
        "num_worker_contexts": run.target.workers,
        "tile_memory_size": run.target.bytes_per_tile,
        "tile_clock_frequency": run.target.clock_hz,
        "is_ipu_model": uses_model(),
        "target_type": IpuTargetType.IPU_MODEL if uses_model() else IpuTargetType.IPU,
    }
    describe_devices(**facts)
    return client


def describe_devices(**facts: Any) -> None:
    """Give the backend's devices the attributes that programs for Graphcore's JAX read."""

    def attribute(name: str, usual: Any) -> property:
        def read(device: Any) -> Any:
            if device.client in hook.emulated_clients:
                return facts[name]
            if usual is None:
                raise AttributeError(f"Only an IPU device has {name!r}.")
            return usual.__get__(device)

        return property(read)

    for name in facts:
        setattr(jax.Device, name, attribute(name, vars(jax.Device).get(name)))


def uses_model() -> bool:
    text = os.environ.get("JAX_IPU_USE_MODEL", "").strip().lower()
    if text in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text in ("", "0", "false", "f", "no", "n", "off"):
        return False
    raise Error(f"JAX_IPU_USE_MODEL must be true or false, not {text!r}.")


def visible_devices() -> list[int]:
    """Emulated IPUs are all alike, so only the number of these matters."""
    text = os.environ.get("JAX_IPU_VISIBLE_DEVICES", "").strip()
    if text in ("", "all"):
        return []
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise Error(f"JAX_IPU_VISIBLE_DEVICES must list numbers, as in '0,1', not {text!r}.")
    return sorted(set(map(int, text.split(","))))


def _device_count() -> int | None:
    wanted, visible = count("JAX_IPU_DEVICE_COUNT"), len(visible_devices())
    if wanted and 0 < visible < wanted:
        raise Error(f"JAX_IPU_DEVICE_COUNT is {wanted}, but JAX_IPU_VISIBLE_DEVICES has {visible}.")
    return wanted or visible or None


def count(variable: str) -> int | None:
    """Graphcore's JAX reads these variables too, and takes -1 as unset."""
    text = os.environ.get(variable, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdecimal() or not int(text):
        raise Error(f"{variable} must be a whole number of 1 or more, not {text!r}.")
    return int(text)
