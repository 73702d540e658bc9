"""Layouts of the tensors that a loop slices or stacks, one entry a trip."""

import dataclasses

from ipusim.ir.graph import Tensor
from ipusim.lowering.tiles.mapping import Layout, linear_layout
from ipusim.lowering.tiles.targets import Target

# A stack may take this much more than an even spread on a tile, to keep each entry in place.
_STACK_SLACK_BYTES = 1024


def stacks_evenly(entry: Layout, count: int, target: Target) -> bool:
    even = count * entry.nbytes / target.tiles
    return bool(entry.placement) or count * entry.max_bytes <= 2 * even + _STACK_SLACK_BYTES


def stacked(entry: Layout, stack: Tensor, target: Target) -> Layout:
    """Each entry of a stack on the tiles where a trip wants it, unless that crowds those tiles."""
    count = stack.shape[0]
    if not count or not stacks_evenly(entry, count, target):
        return linear_layout(stack.shape, stack.dtype, target)
    return dataclasses.replace(
        entry,
        shape=(count, *entry.shape),
        splits=(1, *entry.splits),
        grains=(1, *entry.grains),
        transposes=tuple(
            ((count, *shape), (0, *(axis + 1 for axis in order)))
            for shape, order in entry.transposes
        ),
    )


def entry_of(stack: Layout, count: int) -> Layout | None:
    """The inverse of `stacked`, for a layout that has that form."""
    leading = {shape[:1] + order[:1] for shape, order in stack.transposes} - {(count, 0)}
    if stack.view_of or leading or len(stack.shape) < 2 or stack.shape[0] != count:
        return None
    if stack.splits[0] != 1:
        return None
    return dataclasses.replace(
        stack,
        shape=stack.shape[1:],
        splits=stack.splits[1:],
        grains=stack.grains[1:],
        transposes=tuple(
            (shape[1:], tuple(axis - 1 for axis in order[1:])) for shape, order in stack.transposes
        ),
    )
