"""Tile programming: the user has said where everything lives, so only the cost is left to find."""

from collections.abc import Callable

import numpy as np

from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.tile_programs import OnTiles, TileGather, TileMap
from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Ints, Layout, placed_layout, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices, KernelCode, OpPlan
from ipusim.lowering.tiles.phases import copy_cycles, exchange_phase
from ipusim.lowering.tiles.rules.registry import Layouts, or_linear, planner
from ipusim.lowering.tiles.targets import Target

# Reading the counter, as measured on Bow hardware.
CLOCK_CYCLES = 45


def check_tiles(op: OnTiles, target: Target) -> None:
    highest = max(op.tiles)
    if highest >= target.tiles:
        raise Error(
            f"{op} uses tile {highest}, but target {target.name!r} has {target.tiles} tiles. "
            f"Choose tiles from 0 to {target.tiles - 1}."
        )


@planner("tile_put")
def _put(op: OnTiles, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    home = _placed(op, op.output, target)
    return OpPlan(input_layouts=(home,), output_layouts=(home,), is_view=True)


@planner("tile_clock")
def _clock(op: OnTiles, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    home = _placed(op, op.output, target)
    return _vertices("cycle_count", CLOCK_CYCLES, _entries(op, target)).replace(
        output_layouts=(home,)
    )


@planner("tile_gather")
def _gather(op: TileGather, layouts: Layouts, target: Target, choices: Choices) -> OpPlan:
    """An entry that many tiles want is sent once. One that is already there is copied."""
    x, home = op.inputs[0], _placed(op, op.output, target)
    source, indices = or_linear(layouts[0], x, target).stored(), np.array(op.indices)
    entry = x.size // x.shape[0]
    first, last = (source.tile_of(indices * entry + at) for at in (0, entry - 1))
    tiles = home.block_tiles()
    stays = (first == tiles) & (last == tiles)

    plan = OpPlan(output_layouts=(home,))
    if not stays.all():
        _, distinct = np.unique(indices[~stays], return_index=True)
        sent = np.bincount(first[~stays][distinct]).max() * entry
        received = np.bincount(tiles[~stays], minlength=target.tiles)
        busiest = max(min(sent, source.max_elements), received.max() * entry) * home.itemsize
        involved = np.isin(np.arange(target.tiles), [first[~stays], tiles[~stays]])
        exchange = exchange_phase(busiest, target.tiles, target, messages=int(received.max()))
        plan = plan.then(
            exchange.replace(exchange_code_bytes=involved * exchange.exchange_code_bytes)
        )
    if stays.any():
        copies = np.bincount(tiles[stays], minlength=target.tiles)
        cycles = copy_cycles(copies.max() * entry, home.itemsize)
        plan = plan.then(_vertices("copy", int(cycles), copies))
    return plan


def plan_map(op: TileMap, target: Target, plan_leaf: Callable[[Op], OpPlan]) -> OpPlan:
    """Entries that share a tile take turns. `plan_leaf` plans an op for a chip of one tile."""
    homes = [_placed(op, tensor, target) for tensor in (*op.inputs, *op.outputs)]
    work, entries = op.work, _entries(op, target)
    if work.cycles is None:
        one = _on_one_tile(work.graph, plan_leaf)
    else:
        one = _vertices(op.name, work.cycles, np.ones(1, dtype=np.int64))
    return OpPlan(
        compute_cycles=one.compute_cycles * int(entries.max()),
        flops=one.flops * int(entries.sum()),
        rough=one.rough,
        temporary_bytes=(entries > 0) * one.temporary_bytes,
        code_bytes=(entries > 0) * one.code_bytes,
        vertex_state_bytes=entries * one.vertex_state_bytes,
        kernels=tuple(kernel._replace(tiles=target.tiles) for kernel in one.kernels),
        input_layouts=tuple(homes[: len(op.inputs)]),
        output_layouts=tuple(homes[len(op.inputs) :]),
    )


def _on_one_tile(graph: Graph, plan_leaf: Callable[[Op], OpPlan]) -> OpPlan:
    """A graph's results are not temporaries."""

    last_use = {tensor: op for op in graph.ops for tensor in (*op.outputs, *op.inputs)}
    live: dict[Tensor, int] = {}
    total = OpPlan()
    for op in graph.ops:
        if op.subgraphs:
            plans = [_on_one_tile(subgraph, plan_leaf) for subgraph in op.subgraphs]
            count = op.count if isinstance(op, Loop) else 1
            plan = max(plans, key=lambda plan: plan.cycles).repeated(1 if count is None else count)
            plan = plan.replace(rough=plan.rough or count is None)
        else:
            plan = plan_leaf(op)
        if not plan.is_view:
            made = (tensor for tensor in op.outputs if tensor not in graph.outputs)
            live.update((tensor, tensor.size * stored_itemsize(tensor.dtype)) for tensor in made)
        total = total.then(plan.replace(temporary_bytes=plan.temporary_bytes + sum(live.values())))
        live = {tensor: size for tensor, size in live.items() if last_use[tensor] is not op}
    return total


def _vertices(name: str, cycles: int, counts: Ints) -> OpPlan:
    return OpPlan(
        compute_cycles=cycles,
        code_bytes=(counts > 0) * constants.CONTROL_CODE_BYTES,
        vertex_state_bytes=counts * constants.VERTEX_STATE_BYTES,
        kernels=(KernelCode(name, constants.SMALL_KERNEL_BYTES, 1),),
    )


def _entries(op: OnTiles, target: Target) -> Ints:
    return np.bincount(op.tiles, minlength=target.tiles)


def _placed(op: OnTiles, tensor: Tensor, target: Target) -> Layout:
    check_tiles(op, target)
    return placed_layout(tensor.shape, tensor.dtype, op.tiles, target)
