"""What a program is told of its IPUs, which are emulated and always free."""

import os

from ipusim._core.runs import stated_target
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.targets import Target


def default_target(version: int = 2) -> Target:
    return stated_target() or targets.target({1: "gc2", 21: "c600"}.get(version, "gc200"))


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True, unless the environment asks for PopTorch's own model, or the target has too few."""
    wants_model = "1" in map(os.environ.get, ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))
    return not wants_model and num_ipus <= (default_target().ipus or num_ipus)


def ipuHardwareVersion() -> int:
    target = default_target()
    return 21 if target.fp8 else 1 if target.name == "gc2" else 2
