"""Pooling and its gradient: each tile takes a patch of the field for a few channels."""

import math

from ipusim.ir.ops.compute import PoolGradient, Pooling
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Shape, ceil_div, layout_like, on_tiles, vector_width
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.phases import compute_phase, exchange_phase
from ipusim.lowering.tiles.rules.registry import Layouts, or_linear, planner
from ipusim.lowering.tiles.targets import Target

_VECTORS_OF_CHANNELS = 2


@planner("pool", "pool_grad")
def _pool(op: Pooling, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    backward = isinstance(op, PoolGradient)
    x, pooled = (op.inputs[1], op.inputs[0]) if backward else (op.inputs[0], op.output)
    source = or_linear(layouts[backward], x, target)
    output = layout_like(op.output.shape, op.output.dtype, source, x.shape, target)
    window, strides = op.window, op.strides

    field = [axis for axis in range(x.rank) if window[axis] > 1 or strides[axis] > 1]
    planes = math.prod(pooled.shape[axis] for axis in range(x.rank) if axis not in field)
    channels = max(1, min(planes, _VECTORS_OF_CHANNELS * vector_width(output.itemsize)))
    positions = max(1, ceil_div(ceil_div(pooled.size, channels), target.tiles))
    tiles = max(1, min(target.tiles, ceil_div(pooled.size, channels * positions)))
    patch = _patch(positions, [pooled.shape[axis] for axis in field])
    reach = math.prod(
        min(x.shape[axis], (extent - 1) * min(strides[axis], window[axis]) + window[axis])
        for axis, extent in zip(field, patch, strict=True)
    )
    elements = channels * reach * ceil_div(positions, math.prod(patch))
    # The gradient reads the input, the pooled values and their gradients, and finds each winner.
    nbytes = (elements + 2 * backward * channels * positions) * output.itemsize
    vectors = ceil_div(channels, vector_width(output.itemsize)) * (2 if backward else 1)
    taps = math.prod(window)
    per_position = 8 + 3 * vectors
    if pooled.size * taps <= x.size and positions < target.workers:
        # Few, large windows: the workers share each window as they would a reduction.
        worker = (
            constants.POOL_TAP_CYCLES + ceil_div(taps, target.workers) * positions * vectors * 3
        )
    else:
        per_tap = constants.POOL_TAP_CYCLES + ceil_div(positions, target.workers) * per_position
        worker = taps * per_tap
    name = f"{op.kind}_{op.op}_{x.dtype.name}"
    plan = exchange_phase(nbytes, tiles, target, messages=min(64, ceil_div(reach, 2))).then(
        compute_phase(name, target.workers * (40 + worker), tiles, target)
    )
    return plan.replace(
        temporary_bytes=on_tiles(tiles, nbytes, target),
        output_layouts=(output,),
        flops=pooled.size * taps,
    )


def _patch(positions: int, field: list[int]) -> Shape:
    """The extents of a patch of about this many positions, as near a cube as the field allows."""
    extents = []
    for axis, size in enumerate(field):
        extents.append(max(1, min(size, round(positions ** (1 / (len(field) - axis))))))
        positions = ceil_div(positions, extents[-1])
    return tuple(extents)
