"""Layouts of a loop's operands: those sliced or stacked, one entry a trip, and its weights."""

import dataclasses

from ipusim.ir.graph import Tensor, Trait
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.movement import Reshape, Transpose
from ipusim.lowering.tiles.mapping import Layout, linear_layout
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.phases import exchange_phase
from ipusim.lowering.tiles.targets import Target

# A stack may take this much more than an even spread on a tile, to keep each entry in place.
_STACK_SLACK_BYTES = 1024
# A stack of few entries is not copied whole if that would take more than this share of a tile.
_FEW_ENTRIES, _LARGE_STACK_SHARE = 16, 1 / 32
# What PopLibs' recurrent layers may spend on copies that save time.
_HOISTED_SHARE = 0.2


def plan_entry_fetch(stack: Layout, count: int, target: Target) -> OpPlan | None:
    """Each trip fetching its entry from a stack that stays where it is, if that is the way."""
    is_large = stack.max_bytes > _LARGE_STACK_SHARE * target.bytes_per_tile
    if not is_large or count > _FEW_ENTRIES or stack.view_of:
        return None
    # An entry may lie on a few tiles, which then send all that they hold.
    return exchange_phase(stack.max_bytes, stack.tiles_used, target).repeated(count)


def regrouped_once(loop: Loop, target: Target) -> set[Tensor]:
    """The weights that one product of the body reads, and so can be laid out for it beforehand."""
    if loop.role or loop.count == 1:
        return set()
    readers = loop.body.consumers()

    def has_one_product(x: Tensor) -> bool:
        ops = readers.get(x, [])
        if len(ops) == 1 and isinstance(ops[0], Reshape | Transpose):
            return has_one_product(ops[0].output)
        return len(ops) == 1 and ops[0].has(Trait.PRODUCT)

    weights = set(filter(has_one_product, loop.parameters.captured))
    fit = sum(x.nbytes for x in weights) <= _HOISTED_SHARE * target.memory_bytes
    return weights if fit else set()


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
