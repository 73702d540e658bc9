"""Lets programs that were written for Graphcore's SDK run unchanged."""

import importlib
import sys

from ipusim._bridges import finder
from ipusim._frontends.jax.platform import backend
from ipusim._graphcore import strictness
from ipusim.ir.errors import Error
from ipusim.tessellate_ipu import _fork

__all__ = ["install"]


# The SDK has a module for each op, mostly of the op's name. These are the others.
_OP_MODULES = {
    "popxl.ops": "argminmax batch_norm code_copy l1 l2 lamb logsum negative_log_likelihood pool "
    "random random_seed roialign scaled_add sumsquare",
    "popxl.ops.collectives": "collectives",
    "popxl.ops.var_updates": "accumulate adam_updater adam_var_update copy_var_update",
}


def install(strict: bool | None = None) -> None:
    """Make `popxl`, `popart`, `poptorch`, `popdist` and `tessellate_ipu` import ipusim's modules.

    popxl-addons then imports without compiling anything. JAX gains a backend named "ipu", and
    the flags of Graphcore's fork of it.
    Call it before the program's own imports. With `strict`, a setting that the SDK refuses is
    refused, and not just warned of. A later call changes only that, and only if it says so.
    """
    if strict is not None:
        strictness.is_strict = strict
    # Every alias is entered now. An import hook would bind each submodule on its package as it
    # was asked for, over functions of the same name such as `popxl.ops.call`.
    modules = {"popdist": sys.modules.get("popdist") or importlib.import_module("ipusim.popdist")}
    for name in ("ipusim.popart", "ipusim.popxl", "ipusim.tessellate_ipu"):
        modules |= finder.modules_of(name)
    for name, others in _OP_MODULES.items():
        for member in (*modules[name].__all__, *others.split()):
            modules.setdefault(f"{name}.{member}", modules[name])
    modules["popart_core"] = modules["popart.popart_core"]
    for alias, module in modules.items():
        if sys.modules.get(alias, module) is not module:
            raise Error(
                f"Another {alias!r} has been imported already. Call ipusim.compat.install() "
                "before the program's own imports."
            )
    sys.modules.update(modules)
    finder.install()
    backend.register()
    _fork.install()
