"""Turns a loop of delayed calls into a plain one, in which each call has a condition."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, extract, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, constant
from ipusim.ir.ops.control import DelayedCall, Loop, Parts
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

TICK = np.dtype(np.int32)


@dataclass(frozen=True)
class GuardDelayedCalls(Pass):
    precedes = ("CountCycles", "SeedRounding", "AddChecks", "InlineCalls")

    @staticmethod
    def is_needed(program: Program) -> bool:
        return any(isinstance(op, DelayedCall) for op in program.ops())

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            rewrite(
                graph, lambda e, op: _plain(e, op) if isinstance(op, Loop) and op.ramp else None
            )


def _plain(e: Emitter, loop: Loop) -> list[Tensor]:
    tick, ticks = Tensor((), TICK), loop.trips + loop.ramp
    carried, _, captured = loop.parameters
    inside = Emitter(Graph("ticks", [*carried, tick, *captured], loop.body.outputs))
    for op in loop.body.ops:
        if isinstance(op, DelayedCall):
            window = range(op.delay, op.attrs.pop("delay") + loop.trips)
            op.kind, op.after = "call", ()
            zeros = [inside.full(y.spec) for y in op.result_parts(op.outputs).rest]
            guard(inside, op, tick, window, [*op.parts(op.inputs).carried, *zeros])
        else:
            op.after = ()
            inside.graph.ops.append(op)
    numbers = e.op("iota", shape=(ticks,), dtype=TICK, axis=0)
    operands = Parts(loop.operands.carried, [numbers], loop.operands.captured)
    return e.loop(inside.graph, operands, count=ticks, role=loop.role).outputs


def guard(e: Emitter, op: Op, tick: Tensor, window: range, otherwise: Sequence[Tensor]) -> None:
    """Emit what gives the results of `op` in a window of ticks, and `otherwise` outside it."""
    start, stop = constant(window.start, TICK), constant(window.stop, TICK)
    is_active = e.op("and", e.op("ge", tick, start), e.op("lt", tick, stop))
    operands = list(dict.fromkeys([*op.inputs, *otherwise]))
    idle = extract("idle", [], operands, otherwise)
    active = extract("active", [op], operands, op.outputs)
    e.emit("if", [is_active, *operands], branches=(idle, active)).outputs = op.outputs
