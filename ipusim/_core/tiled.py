"""What lies behind `execution="tiled"`."""

from typing import Any

import jax
import numpy as np

from ipusim._core.options import Options, planning_choices
from ipusim._core.prepared import Prepared
from ipusim.ir.editing import Rule
from ipusim.ir.graph import Op
from ipusim.ir.program import Program
from ipusim.lowering.tiles.coverage import Planned
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk import plan_ops
from ipusim.lowering.xla.numerics.rounding import round_to
from ipusim.lowering.xla.tiled.rules import tiled_rules


def rules_for(prepared: Prepared) -> dict[str, Rule]:
    """The rules that run ops by their plans, if the options ask for that."""
    program, options = prepared.runnable, prepared.options
    if options.execution != "tiled":
        return {}
    overflow = options.half_overflow if options.numerics == "ipu" else "inf"
    # A check has to see an overflow, which saturating partials would hide.
    overflow = "inf" if options.floating_point_checks else overflow

    def to_half(x: jax.Array) -> jax.Array:
        return round_to(x, None, np.dtype(np.float16), overflow, False)

    # Replicas take the devices for themselves, and so does a mesh around the call.
    free = program.replicas == 1 and jax.sharding.get_abstract_mesh().empty
    devices = jax.local_devices() if free else []
    return tiled_rules(
        _plans(program, prepared.for_host, options, prepared.target), devices, to_half
    )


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
    attrs = {k: v for k, v in op.attrs.items() if k != "dtype"} if isinstance(op, Planned) else {}
    return op.kind, op.origin, tuple(x.shape for x in op.inputs), frozenset(attrs.items())
