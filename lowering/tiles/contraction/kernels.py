"""Cycles of the vertices that multiply and that add up partials. Sizes may be arrays."""

from typing import Any

import numpy as np

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.contraction.problem import Precision
from ipusim.lowering.tiles.mapping import ceil_div, vector_width
from ipusim.lowering.tiles.phases import loop_cycles
from ipusim.lowering.tiles.targets import Target

AMP_INPUT_BYTES = 32
_INTEGER_MAC_CYCLES = 4


def grains(method: str, precision: Precision, target: Target) -> tuple[int, int, int]:
    """The groups, depth and columns that a kernel takes at once."""
    if method == "amp":
        units = target.amp_units(precision.operand, precision.partial)
        return 1, AMP_INPUT_BYTES // precision.operand, units
    width = vector_width(precision.operand) if precision.floating else 1
    return (1, width, 1) if method == "dot" else (width, 1, 1)


def amp_pass_cycles(rows: Any, lines: Any, precision: Precision, target: Target) -> Any:
    """Load one grain of weights into the matrix unit, and stream `rows` through it.

    The rows lie in `lines` separate runs, and a worker pays for each run that it starts.
    """
    units = target.amp_units(precision.operand, precision.partial)
    if precision.operand == 4:
        load, three_rows, each_row = 25, 46, 8
    elif precision.operand == 1:
        load, three_rows, each_row = 108, 44, 4
    else:
        load, three_rows, each_row = 25, 41 if (units, precision.partial) == (8, 2) else 31, 4
    worker = three_rows + each_row * (ceil_div(rows, target.workers) - 3)
    worker = worker + constants.CONVOLUTION_ROW_CYCLES * ceil_div(lines - 1, target.workers)
    return load + 2 * units + target.workers * worker


def kernel_cycles(
    method: str,
    block: tuple[Any, Any, Any, Any],
    taps: Any,
    lines: Any,
    precision: Precision,
    target: Target,
) -> Any:
    """One tile's work on a block of (groups, rows, depth, columns), each counted in grains."""
    groups, rows, depth, columns = block
    if method == "amp":
        one_pass = amp_pass_cycles(rows, lines, precision, target)
        return 92 + groups * depth * (15 + taps * columns * one_pass)
    if method == "dot":
        # Each output is a loop over the depth, and then a load, a horizontal add and a store.
        step = 1 if precision.floating else _INTEGER_MAC_CYCLES
        per_output = 10 + step * depth
        shared_rows = ceil_div(rows, target.workers)
        return 92 + groups * columns * taps * target.workers * (20 + shared_rows * per_output)
    vectors = ceil_div(rows * taps, target.workers) * constants.VECTOR_MAC_CYCLES
    starts = constants.CONVOLUTION_ROW_CYCLES * ceil_div(lines * taps, target.workers)
    return 92 + groups * depth * columns * target.workers * (20 + vectors + starts)


def reduction_stages(partials: Any) -> tuple[Any, Any]:
    """How many stages add up this many partials of an output, and the fan-in of each."""
    stages = 1 + (partials >= 16) * 1 + (partials >= 125) * 1
    fan_in = np.ceil(partials ** (1 / stages) - 1e-9).astype(np.int64)
    return stages * (partials > 1), fan_in


def reduction_cycles(outputs: Any, fan_in: Any, itemsize: int, target: Target) -> Any:
    """Adding `fan_in` partials for each of a tile's outputs."""
    vectors = ceil_div(outputs, target.workers * 2 * vector_width(itemsize))
    return 33 + target.workers * (20 + (2 * fan_in + 8) * vectors)


def cast_cycles(elements: Any, precision: Precision, target: Target) -> Any:
    if precision.partial == precision.result:
        return 0
    return loop_cycles(elements, 2, 4, target)
