"""Cycles and memory of a reduction's stages."""

from collections.abc import Sequence

import numpy as np

from ipusim.lowering.tiles.mapping import Ints, Layout
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.reduction.specialisations import GENERAL
from ipusim.lowering.tiles.reduction.stages import ExchangeStage, Stage
from ipusim.lowering.tiles.targets import Target

# Tile cycles for the supervisor to start a compute set (fitted) and each vertex in it (guessed).
COMPUTE_SET_CYCLES = 0
LAUNCH_CYCLES = 6
# All guessed.
_CONTROL_BYTES_PER_COMPUTE_SET = 16
_EXCHANGE_CODE_BYTES = 32
_EXCHANGE_CODE_BYTES_PER_MESSAGE = 4
_GENERAL_KERNEL_BYTES = 700
_SPECIAL_KERNEL_BYTES = 250


def cost_of(stages: Sequence[Stage], source: Layout, target: Target) -> OpPlan:
    total = OpPlan()
    held = source.bytes_per_tile
    for stage in stages:
        last = stage is stages[-1]
        results = _on_tiles(stage, stage.per_holder(stage.results.widths), target)
        results *= stage.kernel.result.size
        plan = _compute(stage, target)
        live = plan.temporary_bytes + (0 if last else results)
        if isinstance(stage, ExchangeStage):
            received = _on_tiles(stage, stage.received_bytes(), target)
            plan = _exchange(stage, held, received, target).then(plan)
            live = received + np.maximum(live, 0 if stage is stages[0] else held)
        total = total.then(plan.replace(temporary_bytes=live))
        held = results
    return total


def _compute(stage: Stage, target: Target) -> OpPlan:
    loads = stage.loads
    cycles, compute_sets = 0, 0
    for busiest, vertices in zip(loads.busiest.T, loads.vertices.T, strict=True):
        if vertices.any():
            per_holder = target.workers * busiest + LAUNCH_CYCLES * vertices
            cycles += COMPUTE_SET_CYCLES + int(_on_tiles(stage, per_holder, target).max())
            compute_sets += 1
    state = _on_tiles(stage, loads.state_bytes, target)
    kernels = {
        f"reduce {v.kernel.op} {v.specialisation} {v.kernel.source.size}>{v.kernel.result.size}": (
            _GENERAL_KERNEL_BYTES if v.specialisation in GENERAL else _SPECIAL_KERNEL_BYTES
        )
        for plan in loads.plans
        for v in plan.vertices
    }
    return OpPlan(
        compute_cycles=cycles,
        temporary_bytes=_on_tiles(stage, loads.scratch, target) * stage.kernel.partial.size,
        code_bytes=(state > 0) * (compute_sets * _CONTROL_BYTES_PER_COMPUTE_SET),
        vertex_state_bytes=state,
        kernels=tuple(kernels.items()),
    )


def _exchange(stage: ExchangeStage, sent: Ints, received: Ints, target: Target) -> OpPlan:
    messages = _on_tiles(stage, stage.per_holder(stage.rows), target)
    busiest = int(max(sent.max(), received.max()))
    return OpPlan(
        exchange_cycles=-(-busiest // target.exchange_bytes_per_cycle),
        sync_cycles=target.sync_cycles,
        exchange_code_bytes=((sent > 0) | (received > 0)) * _EXCHANGE_CODE_BYTES
        + messages * _EXCHANGE_CODE_BYTES_PER_MESSAGE,
    )


def _on_tiles(stage: Stage, per_holder: Ints, target: Target) -> Ints:
    return np.bincount(stage.tiles, per_holder, target.tiles).astype(np.int64)
