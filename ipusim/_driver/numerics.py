"""What lies behind the options on updates and arithmetic."""

from collections.abc import Callable
from typing import Any

from ipusim._options import Options
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.execute import Results


def before_autodiff(options: Options, target: Target) -> list[Pass]:
    return []


def before_loops(options: Options, target: Target) -> list[Pass]:
    return []


def run(
    program: Program, options: Options, target: Target, execute: Callable[[Program], Results]
) -> Results:
    return execute(program)


def guarded(call: Callable[..., Any], options: Options) -> Callable[..., Any]:
    return call
