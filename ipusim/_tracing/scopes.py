"""How origins and settings travel through JAX: in tracebacks and in named scopes."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from ipusim import ir, lowering
from ipusim._tracing import module_names
from ipusim.ir.errors import Error
from ipusim.ir.graph import Origin, Section, Settings
from ipusim.lowering.xla import compat

_MARK = "ipusim="
# An editable install of a checkout without symbolic links keeps the three apart.
_OWN_FOLDERS = tuple(
    folder + os.sep
    for folder in (os.path.dirname(os.path.dirname(__file__)), *ir.__path__, *lowering.__path__)
)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex", "equinox", "haiku", "numpy", "opt_einsum")
_LIBRARY_FOLDERS = tuple(f"-packages{os.sep}{name}{os.sep}" for name in _LIBRARIES)
_LIBRARY_FILES = (contextlib.__file__, functools.__file__)


def annotate(**fields: Any) -> contextlib.AbstractContextManager[None]:
    """Give what is traced inside some fields of `Settings`, or the `node`, `module`, `file` and
    `line` of its origin."""
    return jax.named_scope(_MARK + json.dumps(fields))


@contextlib.contextmanager
def stage(n: int) -> Iterator[None]:
    """Place what is traced inside in stage `n`, which runs on IPU `n % ipus_per_replica`."""
    if not isinstance(n, int) or isinstance(n, bool) or n < 0:
        raise Error(f"A stage is an integer of 0 or more, not {n!r}.")
    with annotate(stage=n):
        yield


def name(x: jax.Array, name: str) -> jax.Array:
    """`x`, under a name by which the IR shows it and a `Trainer` can anchor it."""
    return checkpoint_name(x, name)


def locate(eqn: JaxprEqn, settings: Settings, origin: Origin) -> tuple[Settings, Origin]:
    """The settings and origin of an equation, given those of the equation around it."""
    names, is_backward = compat.scopes(eqn)
    if not origin.node:
        for code, instruction in compat.frames(eqn):
            if not is_library(code.co_filename):
                line = compat.line_of(eqn, code, instruction)
                origin = Origin(code.co_filename, line, origin.module)
                break
            if compat.starts_trace(code):
                break
        if path := module_names.path_of(eqn):  # in place of the scopes that Equinox's layers open
            names = [*path, *(name for name in names if not name.startswith("eqx."))]
    return _scoped(tuple(names), is_backward, settings, origin)


@functools.lru_cache(maxsize=4096)
def _scoped(
    names: tuple[str, ...], is_backward: bool, settings: Settings, origin: Origin
) -> tuple[Settings, Origin]:
    changes: dict[str, Any] = {"section": Section.BACKWARD} if is_backward else {}
    path = [origin.module] if origin.module else []
    for name in names:
        if name.startswith(_MARK):
            changes.update(json.loads(name.removeprefix(_MARK)))
        elif name == compat.RECOMPUTATION_SCOPE:
            changes["recomputed"] = True
        else:
            path.append(name)
    if "node" in changes:
        origin = Origin()
    place = {key: changes.pop(key) for key in ("file", "line", "module", "node") if key in changes}
    changes = {key: tuple(v) if isinstance(v, list) else v for key, v in changes.items()}
    return (
        dataclasses.replace(settings, **changes),
        dataclasses.replace(origin, **{"module": "/".join(path), **place}),
    )


@functools.cache
def is_library(file: str) -> bool:
    in_library = any(folder in file for folder in _LIBRARY_FOLDERS)
    return in_library or file.startswith(_OWN_FOLDERS) or file in _LIBRARY_FILES
