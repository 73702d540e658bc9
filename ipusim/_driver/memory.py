"""The passes that make a program fit one IPU, by their place in the list."""

from ipusim._options import Options
from ipusim.ir.passes import Pass


def before_autodiff(options: Options) -> list[Pass]:
    return []


def after_autodiff(options: Options) -> list[Pass]:
    return []


def after_scheduling(options: Options) -> list[Pass]:
    return []


def after_loops(options: Options) -> list[Pass]:
    return []
