"""Moving a tensor from the layout that one op left to the layout that the next op wants."""

import functools
import math

import numpy as np

from ipusim.lowering.tiles.mapping import Layout, ceil_div
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.phases import ATOM_BYTES, copy_phase, exchange_phase
from ipusim.lowering.tiles.targets import Target

_SAMPLE = 512
# Shorter runs are not worth a message each: they travel together and are sorted out on arrival.
_SHORTEST_MESSAGE_BYTES = 16


@functools.lru_cache(maxsize=8192)
def plan_rearrangement(have: Layout, want: Layout, target: Target) -> OpPlan:
    """An exchange, a copy on each tile, or both. The new copy is the plan's output."""
    nothing = OpPlan(output_layouts=(want,))
    if have == want or not want.size:
        return nothing
    if have.view_of or have.size != want.size:
        distinct = have.view_of or have.size
        fill = copy_phase(want.max_elements, want.itemsize, want.tiles_used, target)
        return plan_fetch(distinct, want, target).then(fill).then(nothing)

    # One block stands for all: follow its elements back to where they are now.
    block = want.blocks - 1
    tiles, positions = have.locate(want.elements(block, _SAMPLE))
    breaks = np.count_nonzero((np.diff(tiles) != 0) | (np.diff(positions) != 1))
    run = max(1, round(len(tiles) / (breaks + 1)))
    runs = ceil_div(want.max_elements, run) if breaks else 1
    copy = copy_phase(
        want.max_elements, want.itemsize, want.tiles_used, target, run if breaks else None
    )
    same_tiles = np.array_equal(have.elements_per_tile, want.elements_per_tile)
    if same_tiles and np.all(tiles == want.block_tiles()[block]):
        return copy.then(nothing) if breaks else nothing

    busiest = max(have.max_bytes, want.max_bytes)
    run_bytes = run * want.itemsize
    if not breaks or (run_bytes >= _SHORTEST_MESSAGE_BYTES and run_bytes % ATOM_BYTES == 0):
        return exchange_phase(busiest, want.tiles_used, target, messages=runs).then(nothing)
    senders = min(runs, len(np.unique(tiles)))
    exchange = exchange_phase(busiest, want.tiles_used, target, messages=senders)
    return exchange.then(copy).then(nothing).replace(temporary_bytes=want.bytes_per_tile)


def plan_fetch(distinct: int, want: Layout, target: Target) -> OpPlan:
    """Bring each tile of `want` its part of a broadcast or slice that shows `distinct` elements."""
    if distinct <= 1 or want.size <= 1:
        # A scalar travels in the state of the vertex that reads it.
        return OpPlan()
    # A block is taken to span the same share of each axis, on a logarithmic scale.
    share = min(1.0, math.log(distinct) / math.log(want.size))
    nbytes = math.ceil(want.max_elements**share) * want.itemsize
    exchange = exchange_phase(nbytes, want.tiles_used, target, messages=ceil_div(nbytes, 128))
    return exchange.replace(temporary_bytes=np.minimum(want.bytes_per_tile, nbytes))
