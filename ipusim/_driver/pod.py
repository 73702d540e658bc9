"""The passes that spread a program over IPUs and streaming memory, by their place in the list."""

from ipusim._options import Options
from ipusim.ir.passes import Pass
from ipusim.lowering.tiles.targets import Target


def before_autodiff(options: Options, target: Target) -> list[Pass]:
    return []


def before_loops(options: Options, target: Target) -> list[Pass]:
    return []


def after_loops(options: Options, target: Target) -> list[Pass]:
    return []


def after_scheduling(options: Options, target: Target) -> list[Pass]:
    return []
