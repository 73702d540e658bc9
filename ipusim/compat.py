"""Lets programs that were written for Graphcore's SDK run unchanged."""

import importlib
import pkgutil
import sys

from ipusim._frontends.jax.platform import backend
from ipusim._graphcore import strictness
from ipusim.ir.errors import Error
from ipusim.tessellate_ipu import _fork

__all__ = ["install"]


def install(strict: bool | None = None) -> None:
    """Make `popxl`, `popart` and `tessellate_ipu`, and their submodules, import ipusim's modules.

    JAX also gains a backend named "ipu", and the flags of Graphcore's fork of it.
    Call it before the program's own imports. With `strict`, a setting that the SDK refuses is
    refused, and not just warned of. A later call changes only that, and only if it says so.
    """
    if strict is not None:
        strictness.is_strict = strict
    # Every alias is entered now. An import hook would bind each submodule on its package as it
    # was asked for, over functions of the same name such as `popxl.ops.call`.
    modules = {}
    for name in ("ipusim.popart", "ipusim.popxl", "ipusim.tessellate_ipu"):
        package = importlib.import_module(name)
        below = [found.name for found in pkgutil.walk_packages(package.__path__, f"{name}.")]
        for each in (name, *below):
            modules[each.removeprefix("ipusim.")] = importlib.import_module(each)
    modules["popart_core"] = modules["popart.popart_core"]
    for alias, module in modules.items():
        if sys.modules.get(alias, module) is not module:
            raise Error(
                f"Another {alias!r} has been imported already. Call ipusim.compat.install() "
                "before the program's own imports."
            )
    sys.modules.update(modules)
    backend.register()
    _fork.install()
