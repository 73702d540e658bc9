"""The modules of Flax NNX and Equinox that an equation was traced in.

They open no scopes, so their names come from the traceback: that of the attribute through which
one was called, as in `self.encoder(x)`, or else that of its class.
"""

import functools
import inspect
import itertools
import linecache
import re
import sys
from types import CodeType

from jax.extend.core import JaxprEqn

from ipusim.lowering.xla import compat

_classes: dict[int, tuple[CodeType, str]] = {}  # by the identity of the code of each `__call__`


def refresh() -> None:
    """Find the classes that have been defined by now."""
    libraries = (sys.modules.get(name) for name in ("flax.nnx", "equinox"))
    pending = [library.Module for library in libraries if hasattr(library, "Module")]  # type: ignore[union-attr]
    while pending:
        pending += (each := pending.pop()).__subclasses__()
        call = vars(each).get("__call__")
        call = inspect.unwrap(getattr(call, "method", call)) if call else None
        if (code := getattr(call, "__code__", None)) and not _is_plumbing(each):
            _classes[id(code)] = code, each.__name__


def _is_plumbing(module: type) -> bool:
    """Equinox makes modules of its own transformations."""
    return module.__module__.startswith(("equinox._", "equinox.internal"))


def path_of(eqn: JaxprEqn) -> list[str]:
    path: list[str] = []
    for code, instruction in compat.frames(eqn) if _classes else ():
        if compat.starts_trace(code):
            break
        if id(code) in _classes:
            if path and (name := _attribute(code, instruction)):
                path[-1] = name
            path.append(_classes[id(code)][1])
    return path[::-1]


@functools.lru_cache(maxsize=4096)
def _attribute(code: CodeType, instruction: int) -> str | None:
    place = next(itertools.islice(code.co_positions(), max(instruction, 0) // 2, None), None)
    if not place or place[0] is None or place[2] is None:
        return None
    line = (
        linecache.getline(code.co_filename, place[0]).encode()[place[2] :].decode(errors="ignore")
    )
    call = re.match(r"(?:jax\.vmap\()?self\.(\w+)\)?\(", line)
    return call[1] if call else None
