"""Cycles and memory of a reduction's stages."""

from collections.abc import Sequence

import numpy as np

from ipusim.lowering.tiles import constants
from ipusim.lowering.tiles.mapping import Ints, Layout
from ipusim.lowering.tiles.op_plan import KernelCode, OpPlan
from ipusim.lowering.tiles.phases import compute_phase, exchange_phase, loop_cycles
from ipusim.lowering.tiles.reduction.operations import Kernel
from ipusim.lowering.tiles.reduction.specialisations import GENERAL, Specialisation
from ipusim.lowering.tiles.reduction.stages import ExchangeStage, Stage
from ipusim.lowering.tiles.targets import Target

# Tile cycles for the supervisor to start each vertex of a compute set (guessed).
LAUNCH_CYCLES = 6


def cost_of(stages: Sequence[Stage], source: Layout, output: Layout, target: Target) -> OpPlan:
    total = OpPlan()
    held = source.bytes_per_tile
    needs_cast = stages[-1].kernel.result.size != output.itemsize
    for stage in stages:
        results = _on_tiles(stage, stage.per_holder(stage.results.widths), target)
        results *= stage.kernel.result.size
        plan = _compute(stage, target)
        live = plan.temporary_bytes + (results if needs_cast or stage is not stages[-1] else 0)
        if isinstance(stage, ExchangeStage):
            received = _on_tiles(stage, stage.received_bytes(), target)
            plan = _exchange(stage, held, received, target).then(plan)
            live = received + np.maximum(live, 0 if stage is stages[0] else held)
        total = total.then(plan.replace(temporary_bytes=live))
        held = results
    if needs_cast:
        cycles = loop_cycles(output.max_elements, 2, 4, target)
        total = total.then(compute_phase("cast", cycles, output.tiles_used, target))
    return total


def _compute(stage: Stage, target: Target) -> OpPlan:
    loads = stage.loads
    cycles, compute_sets = 0, 0
    for busiest, vertices in zip(loads.busiest.T, loads.vertices.T, strict=True):
        if vertices.any():
            per_holder = target.workers * busiest + LAUNCH_CYCLES * vertices
            cycles += round(constants.REDUCTION_START_CYCLES)
            cycles += int(_on_tiles(stage, per_holder, target).max())
            compute_sets += 1
    state = _on_tiles(stage, loads.state_bytes, target)
    kernels = {(v.specialisation, v.kernel): None for plan in loads.plans for v in plan.vertices}
    return OpPlan(
        compute_cycles=cycles,
        temporary_bytes=_on_tiles(stage, loads.scratch, target) * stage.kernel.partial.size,
        code_bytes=(state > 0) * (compute_sets * constants.CONTROL_CODE_BYTES),
        vertex_state_bytes=state,
        kernels=tuple(_code(*kernel, int(np.count_nonzero(state))) for kernel in kernels),
    )


def _code(kind: Specialisation, kernel: Kernel, tiles: int) -> KernelCode:
    name = f"reduce_{kernel.op}_{kind}_{kernel.source.size}_{kernel.result.size}"
    nbytes = constants.LARGE_KERNEL_BYTES if kind in GENERAL else constants.SMALL_KERNEL_BYTES
    return KernelCode(name, nbytes, tiles)


def _exchange(stage: ExchangeStage, sent: Ints, received: Ints, target: Target) -> OpPlan:
    messages = _on_tiles(stage, stage.per_holder(stage.rows), target)
    busiest = int(max(sent.max(), received.max()))
    code = ((sent > 0) | (received > 0)) * constants.EXCHANGE_CODE_BYTES
    return exchange_phase(busiest, target.tiles, target, messages=int(messages.max())).replace(
        exchange_code_bytes=code + messages * constants.MESSAGE_CODE_BYTES
    )


def _on_tiles(stage: Stage, per_holder: Ints, target: Target) -> Ints:
    return np.bincount(stage.tiles, per_holder, target.tiles).astype(np.int64)
