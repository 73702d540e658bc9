"""The two things that tiles do, compute and exchange, as plans from which all others are built."""

import math
from typing import Any

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import VECTOR_BYTES, ceil_div, on_tiles
from ipusim.lowering.tiles.op_plan import KernelCode, OpPlan
from ipusim.lowering.tiles.targets import Target

ATOM_BYTES = 4


def compute_phase(
    kernel: str,
    cycles: float,
    tiles: int,
    target: Target,
    *,
    vertices: int = 1,
    kernel_bytes: int = constants.SMALL_KERNEL_BYTES,
) -> OpPlan:
    """One set of vertices on the first `tiles` tiles, the slowest of which takes `cycles`."""
    return OpPlan(
        compute_cycles=math.ceil(cycles),
        code_bytes=constants.CONTROL_CODE_BYTES,
        vertex_state_bytes=on_tiles(tiles, vertices * constants.VERTEX_STATE_BYTES, target),
        kernels=(KernelCode(kernel, kernel_bytes, tiles),),
    )


def exchange_phase(nbytes: float, tiles: int, target: Target, *, messages: int = 1) -> OpPlan:
    """A sync and an exchange whose busiest tile sends or receives `nbytes` in `messages` pieces."""
    cycles = nbytes / target.exchange_bytes_per_cycle + messages * constants.MESSAGE_CYCLES
    coded = min(messages, constants.MOST_CODED_MESSAGES)
    code = constants.EXCHANGE_CODE_BYTES + coded * constants.MESSAGE_CODE_BYTES
    return OpPlan(
        exchange_cycles=math.ceil(cycles + constants.EXCHANGE_START_CYCLES),
        sync_cycles=target.sync_cycles,
        exchange_code_bytes=on_tiles(tiles, code, target),
    )


def exchange_cycles(nbytes: Any, target: Target) -> Any:
    """The whole time of an exchange phase, for a search to compare candidates by."""
    start = target.sync_cycles + constants.EXCHANGE_START_CYCLES
    return start + nbytes / target.exchange_bytes_per_cycle


def copy_cycles(elements: Any, itemsize: int, run: int | None = None) -> Any:
    """Copying on a tile, in contiguous runs of `run` elements; by default in one piece."""
    if run is None:
        each = itemsize / VECTOR_BYTES
    elif run == 1:
        each = constants.TRANSPOSE_CYCLES
    else:
        each = (ceil_div(run * itemsize, VECTOR_BYTES) + constants.COPY_RUN_CYCLES) / run
        if run * itemsize % ATOM_BYTES:
            each += constants.UNALIGNED_COPY_CYCLES / run
    return constants.COPY_START_CYCLES + elements * each


def copy_phase(
    elements: int, itemsize: int, tiles: int, target: Target, run: int | None = None
) -> OpPlan:
    kernel = "transpose" if run == 1 else "copy"
    return compute_phase(kernel, copy_cycles(elements, itemsize, run), tiles, target)


def loop_cycles(elements: Any, cycles: float, width: int, target: Target, start: int = 29) -> Any:
    """A vertex whose workers share `elements`, each taking `cycles` for every `width` of them."""
    steps = ceil_div(ceil_div(elements, target.workers), width)
    return 11 + target.workers * (start + cycles * steps)
