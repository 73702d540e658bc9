"""The walk of a whole program, which joins the plans of its ops into memory and time.

`graphs` and `steps` turn graphs into the routines of `routine`, `liveness` and `memory` count
their bytes, and `timing` puts their steps on clocks.
"""

from dataclasses import dataclass

from ipusim.ir.graph import Op
from ipusim.ir.ops.exchange import IpuCopy
from ipusim.ir.program import Program
from ipusim.lowering.tiles.op_plan import Choices, OpPlan
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk.graphs import Walker
from ipusim.lowering.tiles.walk.liveness import find_peaks, hand_over_arguments
from ipusim.lowering.tiles.walk.memory import Memory, find_memory
from ipusim.lowering.tiles.walk.routine import Place, Routine
from ipusim.lowering.tiles.walk.steps import Machine

__all__ = ["TileProgram", "plan_ops", "plan_program"]


@dataclass(frozen=True)
class TileProgram:
    """One replica of a program, laid out on tiles."""

    machine: Machine
    routines: list[Routine]  # callees before their callers, so the main routine is last
    memory: dict[Place, Memory]

    @property
    def main(self) -> Routine:
        return self.routines[-1]


def plan_program(
    program: Program, target: Target, choices: Choices, *, io_tiles: int = 0, ipus: int = 1
) -> TileProgram:
    """Plan a prepared program for `ipus` IPUs, or for as many more as its ops are placed on."""
    for op in program.ops():
        last = max(op.source, op.destination) if isinstance(op, IpuCopy) else 0
        ipus = max(ipus, last + 1, (op.settings.ipu or 0) + 1)
    walker = Walker(Machine(target, choices, io_tiles, ipus))
    walker.main(program.main)
    routines = list(walker.routines.values())
    hand_over_arguments(routines)
    for routine in routines:
        walker.machine.spreader.spread(routine.temporaries)
        find_peaks(routine, lambda place: walker.machine.at(place).tiles)
    return TileProgram(walker.machine, routines, find_memory(walker.machine, routines, program))


def plan_ops(
    program: Program, target: Target, choices: Choices, *, io_tiles: int = 0
) -> dict[Op, OpPlan]:
    """The plan that is costed for each op that does work; views have none."""
    routines = plan_program(program, target, choices, io_tiles=io_tiles).routines
    return {s.op: s.plan for r in reversed(routines) for s in r.steps if s.op and not s.callees}
