"""The "ipu" backend: a second client of the CPU, with a device for each IPU."""

import dataclasses
import os
from typing import Any

import jax

from ipusim._core import runs
from ipusim._frontends.jax.platform import hook
from ipusim.ir.errors import Error
from ipusim.lowering.xla import compat

NAME = "ipu"
_is_registered = False


def register() -> None:
    """Make `jax.devices("ipu")` work. They are the default only if `jax_platforms` says so."""
    global _is_registered
    if not _is_registered:
        _is_registered = True
        compat.add_backend(NAME, _start)


def _start() -> Any:
    """JAX only logs what a plugin raises, but shows an error from here."""
    run = runs.start()
    if tiles := _count("JAX_IPU_MODEL_NUM_TILES"):
        run.target = dataclasses.replace(run.target, tiles=tiles)
    hook.install()
    client = compat.cpu_client(_count("JAX_IPU_DEVICE_COUNT") or run.target.ipus)
    hook.emulated_clients.append(client)
    facts = {
        "platform": NAME,
        "num_tiles": run.target.tiles,
        "num_worker_contexts": run.target.workers,
        "tile_memory_size": run.target.bytes_per_tile,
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


def _count(variable: str) -> int | None:
    """Graphcore's JAX reads these variables too, and takes -1 as unset."""
    text = os.environ.get(variable, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdecimal() or not int(text):
        raise Error(f"{variable} must be a whole number of 1 or more, not {text!r}.")
    return int(text)
