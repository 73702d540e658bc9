"""A JAX-backed emulator of Graphcore's IPU: what a program computes, if it fits, and how fast.

The names in `__all__` are public. Each is imported when first used, so that `import ipusim`
neither loads JAX nor changes any of its settings.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ipusim._version import __version__ as __version__

if TYPE_CHECKING:
    from ipusim import compat as compat
    from ipusim import fp8 as fp8
    from ipusim import hosts as hosts
    from ipusim import ir as ir
    from ipusim import onnx_backend as onnx_backend
    from ipusim import optimizers as optimizers
    from ipusim import popart as popart
    from ipusim import poptorch as poptorch
    from ipusim import popxl as popxl
    from ipusim import tiles as tiles
    from ipusim import torch as torch
    from ipusim._core.options import Options as Options
    from ipusim._frontends.builder.executable import Executable as Executable
    from ipusim._frontends.builder.executable import compile as compile
    from ipusim._frontends.jax.jit import jit as jit
    from ipusim._frontends.jax.objective import TrainState as TrainState
    from ipusim._frontends.jax.platform.blocks import emulate as emulate
    from ipusim._frontends.jax.platform.blocks import report as report
    from ipusim._frontends.jax.pmap import pmap as pmap
    from ipusim._frontends.jax.settings import settings as settings
    from ipusim._frontends.jax.trainer import Trainer as Trainer
    from ipusim._frontends.jax.trainer import gradient_of as gradient_of
    from ipusim._frontends.jax.verify import VerificationError as VerificationError
    from ipusim._frontends.onnx import Model as Model
    from ipusim._frontends.onnx import load as load
    from ipusim._operators.scatter_reduce import scatter_reduce as scatter_reduce
    from ipusim._plan import NoPlanError as NoPlanError
    from ipusim._plan import Plan as Plan
    from ipusim._plan import plan as plan
    from ipusim._plan import plan_inference as plan_inference
    from ipusim._report import Report as Report
    from ipusim._tracing.custom_op import custom_op as custom_op
    from ipusim._tracing.scopes import name as name
    from ipusim._tracing.scopes import stage as stage
    from ipusim.ir.errors import Error as Error
    from ipusim.ir.errors import GraphError as GraphError
    from ipusim.ir.errors import IpusimWarning as IpusimWarning
    from ipusim.ir.errors import OutOfMemoryError as OutOfMemoryError
    from ipusim.ir.ports import Anchor as Anchor
    from ipusim.lowering.tiles.targets import Target as Target
    from ipusim.lowering.tiles.targets import target as target


_MODULES = (
    "compat",
    "fp8",
    "hosts",
    "ir",
    "onnx_backend",
    "optimizers",
    "popart",
    "popxl",
    "tessellate_ipu",
    "tiles",
)
_WITH_TORCH = ("poptorch", "torch")  # which `import *` and `dir` leave out, as it may be absent
_HOMES = {
    "_tracing.custom_op": ("custom_op",),
    "_frontends.builder.executable": ("Executable", "compile"),
    "_frontends.jax.jit": ("jit",),
    "_frontends.onnx": ("Model", "load"),
    "_core.options": ("Options",),
    "_plan": ("NoPlanError", "Plan", "plan", "plan_inference"),
    "_frontends.jax.platform.blocks": ("emulate", "report"),
    "_frontends.jax.pmap": ("pmap",),
    "_report": ("Report",),
    "_operators.scatter_reduce": ("scatter_reduce",),
    "_tracing.scopes": ("name", "stage"),
    "_frontends.jax.settings": ("settings",),
    "_frontends.jax.objective": ("TrainState",),
    "_frontends.jax.trainer": ("Trainer", "gradient_of"),
    "_frontends.jax.verify": ("VerificationError",),
    "ir.errors": ("Error", "GraphError", "IpusimWarning", "OutOfMemoryError"),
    "ir.ports": ("Anchor",),
    "lowering.tiles.targets": ("Target", "target"),
}
_HOME_OF = {each: home for home, names in _HOMES.items() for each in names}

__all__ = sorted([*_MODULES, *_HOME_OF])


def __getattr__(attribute: str) -> Any:
    if attribute in (*_MODULES, *_WITH_TORCH):
        return importlib.import_module(f"ipusim.{attribute}")
    if attribute not in _HOME_OF:
        raise AttributeError(f"module 'ipusim' has no attribute {attribute!r}")
    home = importlib.import_module(f"ipusim.{_HOME_OF[attribute]}")
    value = globals()[attribute] = getattr(home, attribute)
    return value


def __dir__() -> list[str]:
    return __all__
