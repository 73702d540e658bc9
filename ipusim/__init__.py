"""A JAX-backed emulator of Graphcore's IPU: what a program computes, if it fits, and how fast.

The names in `__all__` are public. Each is imported when first used, so that `import ipusim`
neither loads JAX nor changes any of its settings.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipusim import ir, optimizers, tiles
    from ipusim._executable import Executable, compile
    from ipusim._jit import jit
    from ipusim._onnx import load
    from ipusim._options import Options
    from ipusim._report import Report
    from ipusim._tracing.scopes import stage
    from ipusim.ir.errors import Error, GraphError, IpusimWarning, OutOfMemoryError
    from ipusim.ir.program import Anchor
    from ipusim.lowering.tiles.targets import Target, target

__version__ = "0.1.0"

_SUBPACKAGES = (
    "compat",
    "fp8",
    "hosts",
    "ir",
    "onnx_backend",
    "optimizers",
    "popart",
    "popxl",
    "tiles",
)
_HOMES = {
    "_custom_op": ("custom_op",),
    "_executable": ("Executable", "compile"),
    "_jit": ("jit",),
    "_onnx": ("load", "Model"),
    "_options": ("Options",),
    "_plan": ("plan",),
    "_pmap": ("pmap",),
    "_report": ("Report",),
    "_scatter_reduce": ("scatter_reduce",),
    "_tracing.settings": ("settings",),
    "_tracing.scopes": ("stage", "name"),
    "_training.objective": ("TrainState",),
    "_training.trainer": ("Trainer", "gradient_of"),
    "_training.verify": ("VerificationError",),
    "ir.errors": ("Error", "GraphError", "IpusimWarning", "OutOfMemoryError"),
    "ir.program": ("Anchor",),
    "lowering.tiles.targets": ("Target", "target"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = [
    "Anchor",
    "Error",
    "Executable",
    "GraphError",
    "IpusimWarning",
    "Options",
    "OutOfMemoryError",
    "Report",
    "Target",
    "compile",
    "ir",
    "jit",
    "load",
    "optimizers",
    "stage",
    "target",
    "tiles",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"ipusim.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'ipusim' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"ipusim.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
