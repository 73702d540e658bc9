"""What lies behind `execution="tiled"` and tile programs."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ipusim._core.options import Options, planning_choices
from ipusim.ir.editing import clone_program
from ipusim.ir.graph import Op
from ipusim.ir.program import Program
from ipusim.lowering.tiles.coverage import PLANNED_KINDS
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.rules.tile_programs import check_tiles
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk import plan_ops, plan_program
from ipusim.lowering.xla.execute import Results, execute
from ipusim.lowering.xla.numerics.rounding import round_to
from ipusim.lowering.xla.host_passes.clock import count_cycles
from ipusim.lowering.xla.tiled.rules import tiled_rules


def with_clock(program: Program, options: Options, target: Target) -> Program:
    """The program or, if it reads the cycle counter, a copy that keeps the count."""
    by_hand = [op for op in program.ops() if "tiles" in op.attrs]
    for op in by_hand:
        check_tiles(op, target)
    if any(op.kind == "tile_clock" for op in by_hand):
        program = clone_program(program)
        planned = plan_program(
            program, target, planning_choices(options), io_tiles=options.io_tiles
        )
        count_cycles(program, planned)
    return program


def run(
    program: Program,
    values: Mapping[str, Any],
    options: Options,
    target: Target,
    costed: Program | None = None,
) -> Results:
    """`costed` is the program that the report reads, if `program` is a copy made for running."""
    if options.execution != "tiled":
        return execute(program, values)
    overflow = options.half_overflow if options.numerics == "ipu" else "inf"
    # A check has to see an overflow, which saturating partials would hide.
    overflow = "inf" if options.floating_point_checks else overflow

    def to_half(x: jax.Array) -> jax.Array:
        return round_to(x, None, np.dtype(np.float16), overflow, False)

    # Replicas take the devices for themselves, and so does a mesh around the call.
    free = program.replicas == 1 and jax.sharding.get_abstract_mesh().empty
    devices = jax.local_devices() if free else []
    plans = _plans(program, costed or program, options, target)
    return execute(program, values, tiled_rules(plans, devices, to_half))


def _plans(program: Program, costed: Program, options: Options, target: Target) -> dict[Op, OpPlan]:
    """IPU numerics widen the types of ops, which must not change how they are cut over tiles."""
    plans = plan_ops(costed, target, planning_choices(options), io_tiles=options.io_tiles)
    if program is costed:
        return plans
    originals: dict[Any, list[Op]] = {}
    for op in reversed(list(costed.ops())):
        originals.setdefault(_likeness(op), []).append(op)
    twins = {op: same.pop() for op in program.ops() if (same := originals.get(_likeness(op)))}
    return {op: plans[twin] for op, twin in twins.items() if twin in plans}


def _likeness(op: Op) -> Any:
    attrs = {k: v for k, v in op.attrs.items() if k != "dtype"} if op.kind in PLANNED_KINDS else {}
    return op.kind, op.origin, tuple(x.shape for x in op.inputs), frozenset(attrs.items())
