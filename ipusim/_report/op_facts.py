"""What a report says of one step's plan: its shapes, its tiles, and what limits it."""

import functools
from typing import NamedTuple

import numpy as np

from ipusim.ir.graph import Spec
from ipusim.lowering.tiles.contraction.problem import ContractionPlan
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.reduction import ReductionPlan
from ipusim.lowering.tiles.slicing import SlicePlan
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk.routine import Step

_MOST_OPERANDS = 3
_FEW_TILES = 0.25  # of a chip
_METHODS = {"amp": "matrix unit", "dot": "dot products", "groupwise": "across groups"}


class Facts(NamedTuple):
    tiles: int
    exchange_bytes: int  # of one run
    plan: str
    limit: str


def shapes_of(step: Step) -> str:
    if step.op is None:
        return _signature(tuple(x.tensor.spec for x in step.reads or step.makes), ())
    if step.callees:
        return ""
    return _signature(*(tuple([x.spec for x in xs]) for xs in (step.op.inputs, step.op.outputs)))


@functools.lru_cache(maxsize=4096)
def _signature(operands: tuple[Spec, ...], results: tuple[Spec, ...]) -> str:
    def listed(specs: tuple[Spec, ...]) -> str:
        arrays = [spec for spec in specs if spec.shape] or specs[:1]
        more = len(arrays) - _MOST_OPERANDS
        return ", ".join(map(str, arrays[:_MOST_OPERANDS])) + (f" and {more} more" * (more > 0))

    return " -> ".join(filter(None, map(listed, (operands, results))))


def facts_of(step: Step, target: Target) -> Facts:
    plan = step.plan
    tiles = min(target.tiles, _tiles(plan))
    # On the chip, only the busiest tile's bytes are planned. The others are taken to be like it.
    on_chip = plan.exchange_cycles * target.exchange_bytes_per_cycle * tiles
    moved = plan.link_bytes + plan.streaming_bytes + plan.host_bytes or on_chip
    return Facts(tiles, int(moved), _described(plan.detail), _limit(step, tiles, target))


def _tiles(plan: OpPlan) -> int:
    if isinstance(plan.detail, ContractionPlan | SlicePlan):
        return plan.detail.tiles_used
    layouts = (layout for layout in (*plan.output_layouts, *plan.input_layouts) if layout)
    counts = [kernel.tiles for kernel in plan.kernels] or [each.tiles_used for each in layouts]
    return int(max(counts, default=np.count_nonzero(plan.exchange_code_bytes)))


def _limit(step: Step, tiles: int, target: Target) -> str:
    plan = step.plan
    if plan.exchange_cycles + plan.sync_cycles > plan.compute_cycles:
        routes = {"IPU links": plan.link_bytes, "streaming memory": plan.streaming_bytes}
        on_chip = "sync" if plan.sync_cycles > plan.exchange_cycles else "exchange"
        return next((name for name, nbytes in routes.items() if nbytes), on_chip)
    if tiles < _FEW_TILES * target.tiles:
        return "few tiles"
    on_matrix_unit = isinstance(plan.detail, ContractionPlan) and plan.detail.method == "amp"
    return "matrix unit" if on_matrix_unit else "vector units"


def _described(detail: object) -> str:
    if isinstance(detail, ContractionPlan):
        cuts = {
            "groups": detail.group_split,
            "rows": detail.position_split,
            "depth": detail.partials_per_output,
            "columns": detail.column_split,
        }
        method = f"{_METHODS[detail.method]}, {detail.partial_dtype} partials"
        return "; ".join([method, *_cuts(cuts, detail.serial_steps)])
    if isinstance(detail, SlicePlan):
        cuts = {
            "groups": detail.group_split,
            "rows": detail.row_split,
            "features": detail.feature_split,
            "lookups": detail.lookup_split,
        }
        return "; ".join(_cuts(cuts, detail.serial_lookups))
    if isinstance(detail, ReductionPlan):
        return ", then ".join(stage.phase.replace("_", " ") for stage in detail.stages)
    return ""


def _cuts(parts: dict[str, int], steps: int) -> list[str]:
    over_tiles = " x ".join(f"{count} {axis}" for axis, count in parts.items() if count > 1)
    return [f"cut into {over_tiles}" if over_tiles else "uncut", *[f"{steps} turns"] * (steps > 1)]
