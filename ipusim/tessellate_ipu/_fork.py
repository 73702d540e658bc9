"""Gives JAX the flags and names that programs for Graphcore's fork of it use."""

import functools
import os
import sys
from types import ModuleType
from typing import Any

import jax
import jax.core
from jax.extend.core import Primitive

from ipusim._frontends.jax.platform import backend
from ipusim.ir.errors import Error

# The backend reads each from the variable of the same name in capitals.
_READERS = {
    "jax_ipu_device_count": lambda: backend.count("JAX_IPU_DEVICE_COUNT") or -1,
    "jax_ipu_model_num_tiles": lambda: backend.count("JAX_IPU_MODEL_NUM_TILES") or -1,
    "jax_ipu_use_model": backend.uses_model,
    "jax_ipu_visible_devices": lambda: ",".join(map(str, backend.visible_devices())) or None,
}


class Flags:
    """`jax.config.FLAGS`: the fork's options and JAX's own, as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name in _READERS:
            return _READERS[name]()
        if name not in jax.config.values:
            raise AttributeError(f"Neither JAX nor ipusim has a flag {name!r}.")
        return jax.config.values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        jax.config.update(name, value)


@functools.cache
def install() -> None:
    usual_update = jax.config.update

    def update(name: str, val: Any) -> None:
        if name in _READERS:
            _set_flag(name, val)
        else:
            usual_update(name, val)

    vars(jax.config).update(FLAGS=Flags(), update=update)
    _add_module("jax.config", config=jax.config)
    _add_module(
        "jaxlib.ipu_xla_client",
        IpuDevice=jax.Device,
        IpuPjRtDevice=jax.Device,
        IpuTargetType=backend.IpuTargetType,
    )
    # JAX has moved these since, and `array.device()` has become the attribute `array.device`.
    vars(jax).setdefault("ShapedArray", jax.core.ShapedArray)
    vars(jax.core).setdefault("Primitive", Primitive)
    jax.Device.__call__ = lambda device: device


def _set_flag(name: str, value: Any) -> None:
    variable, read = name.upper(), _READERS[name]
    text = os.environ.get(variable, "")
    before = read()
    os.environ[variable] = "" if value is None else str(value)
    try:
        if read() != before and backend.has_started():
            raise Error(
                f"The IPU devices exist already, so {name} can no longer change. "
                "Set it before the program's first array or call of jax.devices."
            )
    except Error:
        os.environ[variable] = text
        raise


def _add_module(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
