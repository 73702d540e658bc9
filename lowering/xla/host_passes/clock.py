"""Gives `tile_clock` ops their values, by making a program count its own modelled cycles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import Array

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, constant
from ipusim.ir.ops.tile_programs import TileClock
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Buffer
from ipusim.ir.program import Program
from ipusim.lowering.tiles.walk import TileProgram

# A buffer is the one kind of state that reaches into every loop and branch, so the count follows
# the trips and branches that a run really takes.
_CLOCK = Buffer("<clock>", (2,), np.dtype(np.uint32), space="remote", scratch=True)


@dataclass(frozen=True)
class CountCycles(Pass):
    plan: Callable[[Program], TileProgram] = field(repr=False)

    # It has to plan the very program that is costed.
    precedes = ("RollPipeline", "HalfPartials", "RoundResults", "AddChecks", "InlineCalls")

    def run(self, program: Program) -> None:
        _count_cycles(program, self.plan(program))


def _count_cycles(program: Program, planned: TileProgram) -> None:
    graph_of = {op: graph for graph in program.graphs() for op in graph.ops}
    cycles: dict[Op | Graph, int] = {}
    for routine in planned.routines:
        # A copy that is no op is charged to the next op, or else to the end of the graph.
        waiting, graph = 0, None
        for step in routine.steps:
            waiting += step.plan.cycles
            if step.op:
                cycles[step.op], waiting, graph = waiting, 0, graph_of[step.op]
        if graph:
            cycles[graph] = waiting
    for graph in program.graphs():
        _count_in(graph, cycles)


def _count_in(graph: Graph, cycles: Mapping[Op | Graph, int]) -> None:
    uncounted = 0

    def rule(emitter: Emitter, op: Op) -> list[Tensor] | None:
        nonlocal uncounted
        uncounted += cycles.get(op, 0)
        if not isinstance(op, TileClock) and not op.subgraphs:
            return None
        now, uncounted = _advance(emitter, uncounted), 0
        if op.subgraphs:
            return None
        return [emitter.op("broadcast", now, shape=op.output.shape, axes=(1,))]

    rewrite(graph, rule)
    _advance(Emitter(graph), uncounted + cycles.get(graph, 0))


def _advance(emitter: Emitter, cycles: int) -> Tensor:
    slot, words = constant(0, np.int32), constant(divmod(cycles, 1 << 32)[::-1], np.uint32)
    before = emitter.op("remote_load", slot, buffer=_CLOCK)
    now = emitter.op("opaque", before, words, name="clock", function=_add, results=(_CLOCK.spec,))
    emitter.emit("remote_store", [slot, now], buffer=_CLOCK)
    return now


def _add(x: Array, y: Array) -> list[Array]:
    """64-bit addition on (low, high) words."""
    total = jnp.add(x, y)
    return [total.at[1].add((total[0] < x[0]).astype(np.uint32))]
