"""What lies behind `execution="tiled"`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ipusim._core.options import Options, planning_choices
from ipusim._core.passes import partials_overflow
from ipusim._core.prepared import Prepared
from ipusim.ir.graph import Op
from ipusim.ir.mesh import users_axes
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.program import Program
from ipusim.lowering.tiles.coverage import Planned
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk import plan_ops
from ipusim.lowering.xla.devices import sharing_tiles
from ipusim.lowering.xla.execute import Results, execute
from ipusim.lowering.xla.numerics.rounding import round_to
from ipusim.lowering.xla.tiled.rules import tiled_rules


def execute_tiled(prepared: Prepared, values: Mapping[str, Any]) -> Results:
    """Run the ops by their plans."""
    program, options = prepared.runnable, prepared.options
    overflow = partials_overflow(options)

    def to_half(x: jax.Array) -> jax.Array:
        return round_to(x, None, np.dtype(np.float16), overflow, False)

    plans = _plans(program, prepared.for_host, options, prepared.target)
    # A mesh of the user's takes the devices for itself, and effects keep their order on one.
    has_effects = any(isinstance(op, Opaque) and op.effects for op in program.ops())
    is_free = not (users_axes(program.mesh) or has_effects)
    with sharing_tiles(program.replicas) if is_free else contextlib.nullcontext() as mesh:
        return execute(program, values, tiled_rules(plans, mesh, to_half))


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
