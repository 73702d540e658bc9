"""`SessionOptions`, and the fields of `ipusim.Options` that they stand for."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from ipusim.ir.errors import IpusimWarning


@dataclass(slots=True)
class SessionOptions:
    # Read by the front ends
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableInplaceAmbiguityChecking: bool = False
    groupNormStridedChannelGrouping: bool = False

    # Translated
    numIOTiles: int = 0
    enableStochasticRounding: bool = False
    enableFloatingPointChecks: bool = False
    throwIfLog2ScaleTensorNotInRange: bool = True
    partialsTypeMatMuls: str = ""

    # For Poplar alone
    engineOptions: dict[str, str] = field(default_factory=dict)
    reportOptions: dict[str, str] = field(default_factory=dict)
    enableEngineCaching: bool = False
    cachePath: str = "session_cache"


_POPLAR_ONLY = ("engineOptions", "reportOptions", "enableEngineCaching", "cachePath")


def explicit_options(given: SessionOptions) -> dict[str, Any]:
    """The fields of `Options` for a PopXL program, which writes its own loops and placement."""
    unused = [n for n in _POPLAR_ONLY if getattr(given, n) != getattr(SessionOptions(), n)]
    if unused:
        message = f"Only Poplar could honour these options, so they have no effect: {unused}."
        warnings.warn(message, IpusimWarning, stacklevel=3)
    return {
        "io_tiles": given.numIOTiles,
        "stochastic_rounding": given.enableStochasticRounding,
        "floating_point_checks": given.enableFloatingPointChecks,
        "check_fp8_scale": given.throwIfLog2ScaleTensorNotInRange,
        "partials": "float16" if given.partialsTypeMatMuls == "half" else "float32",
    }
