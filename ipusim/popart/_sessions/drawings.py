"""Graphviz files of the IR at the checkpoints that `dotChecks` or POPART_DOT_CHECKS name,
and its JSON for POPART_IR_DUMP."""

import os
import warnings
from pathlib import Path

from ipusim._core.prepared import Prepared
from ipusim._files import write_text
from ipusim._graphcore.session_options import SessionOptions
from ipusim.ir.errors import IpusimWarning
from ipusim.popart._sessions.transforms import CHECKPOINTS


def draw(prepared: Prepared, given: SessionOptions) -> None:
    if path := os.environ.get("POPART_IR_DUMP"):
        write_text(path, prepared.text(format="json"))
    names = [*given.dotChecks, *os.environ.get("POPART_DOT_CHECKS", "").split(":")]
    asked = {str(name).upper() for name in names if name}
    if unknown := asked - {"ALL", *map(str.upper, CHECKPOINTS)}:
        warnings.warn(
            f"Nothing is drawn for {sorted(unknown)}. The checks are {', '.join(CHECKPOINTS)}.",
            IpusimWarning,
            stacklevel=4,
        )
    for check, checkpoint in CHECKPOINTS.items():
        if asked & {"ALL", check.upper()}:
            prepared.save(Path(given.logDir) / f"{check}.dot", checkpoint)
