"""Graphviz files of the IR at the checkpoints that `dotChecks` or POPART_DOT_CHECKS name."""

import os
import warnings
from pathlib import Path

from ipusim._core.prepared import Prepared
from ipusim._graphcore.session_options import SessionOptions
from ipusim.ir.errors import IpusimWarning

_CHECKPOINTS = {
    "Fwd0": "imported",
    "Fwd1": "forward",
    "Bwd0": "backward",
    "PreAlias": "loops",
    "MainLoops": "loops",
    "Final": "final",
}


def draw(prepared: Prepared, given: SessionOptions) -> None:
    names = [*given.dotChecks, *os.environ.get("POPART_DOT_CHECKS", "").split(":")]
    asked = {str(name).upper() for name in names if name}
    if unknown := asked - {"ALL", *map(str.upper, _CHECKPOINTS)}:
        warnings.warn(
            f"Nothing is drawn for {sorted(unknown)}. The checks are {', '.join(_CHECKPOINTS)}.",
            IpusimWarning,
            stacklevel=4,
        )
    for check, checkpoint in _CHECKPOINTS.items():
        if asked & {"ALL", check.upper()}:
            prepared.save(Path(given.logDir) / f"{check}.dot", checkpoint)
