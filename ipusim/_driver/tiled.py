"""What lies behind `execution="tiled"` and tile programs."""

from collections.abc import Mapping
from typing import Any

from ipusim._options import Options
from ipusim.ir.program import Program
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.execute import Results, execute


def run(program: Program, values: Mapping[str, Any], options: Options, target: Target) -> Results:
    return execute(program, values)
