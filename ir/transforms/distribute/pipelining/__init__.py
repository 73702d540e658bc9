"""Pipelining: stages, and host transfers, work on different micro-batches at the same time.

`stages` and `overlap` divide the innermost main loop into cells, and `schedule` writes out the
fill, the steady state and the flush, with `stashes` for the values that wait.
"""

from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.ops.control import Loop
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.pipelining.accumulators import (
    SplitAccumulators,
    shared_accumulators,
)
from ipusim.ir.transforms.distribute.pipelining.overlap import (
    movable_transfers,
    prefetch_across_trips,
    separate_transfers,
)
from ipusim.ir.transforms.distribute.pipelining.schedule import Cell, Label, Schedule, Unit
from ipusim.ir.transforms.distribute.pipelining.stages import Stages, open_calls
from ipusim.ir.transforms.distribute.pipelining.stashes import Stashes
from ipusim.ir.transforms.training.main_loops import MICRO_BATCHES, STEPS

__all__ = ["PIPELINE", "Pipeline", "SplitAccumulators"]

PIPELINE = "pipeline"  # the role of a pipeline's steady loop


@dataclass(frozen=True)
class Pipeline(Pass):
    stages: bool = True
    overlap: str = "just_in_time"  # or "inner_loop", or "all_loops"
    overlap_streams: tuple[tuple[str, str], ...] = ()  # those that differ from `overlap`
    remote_stashes: bool = False

    follows = ("PlaceOps", "MainLoops")

    def run(self, program: Program) -> None:
        loops = {
            op.role: (graph, op)
            for graph in program.graphs()
            for op in graph.ops
            if isinstance(op, Loop)
        }
        graph, loop = loops.get(MICRO_BATCHES) or loops.get(STEPS) or (program.main, None)
        if self.stages:
            _require_depth(program, loop)
        modes = self._modes(program)
        streams = {name for name, mode in modes.items() if mode != "just_in_time"}
        if loop and self.stages:
            open_calls(loop.body)
        transfers = movable_transfers(loop.body, streams) if loop else set()
        if not transfers and (streams or self.overlap != "just_in_time"):
            program.note(
                "Overlapping host transfers has no effect: no stream is read or written once a "
                "micro-batch. Set accumulation or device_iterations."
            )
        if loop and (self.stages or transfers):
            self._rewrite(graph, loop, transfers)
        if STEPS in loops and MICRO_BATCHES in loops:
            outer = loops[STEPS][1]
            early = {name for name, mode in modes.items() if mode == "all_loops"}
            rewrite(
                program.main,
                lambda e, op: prefetch_across_trips(e, outer, early) if op is outer else None,
            )

    def _modes(self, program: Program) -> dict[str, str]:
        modes = {b.name: self.overlap for b in program.buffers() if b.space == "host"}
        for name, _ in self.overlap_streams:
            if modes and name not in modes:
                raise GraphError(f"overlap_streams: no stream is {name!r}. {suggest(name, modes)}")
        return modes | dict(self.overlap_streams)

    def _rewrite(self, graph: Graph, loop: Loop, transfers: set[Op]) -> None:
        body = loop.body
        if self.stages:
            cells, labels = Stages(loop).cells()
        else:
            e = Emitter(body)
            made = body.producers()
            body.outputs = [x if x in made else e.op("identity", x) for x in body.outputs]
            whole = Cell(0, Unit(loop.settings.ipu))
            cells, labels = dict.fromkeys(body.ops, whole), {whole: Label(body.name)}
        separate_transfers(body, cells, transfers)
        shared = shared_accumulators(graph, loop, cells)
        schedule = Schedule(loop, cells, labels, Stashes(self.remote_stashes), shared)
        role = PIPELINE if self.stages else loop.role

        def replace(e: Emitter, op: Op) -> list[Tensor] | None:
            return schedule.emit(e, role) if op is loop else None

        rewrite(graph, replace)


def _require_depth(program: Program, loop: Loop | None) -> None:
    ops = list(program.ops())
    stages = 1 + max((op.settings.stage or 0 for op in ops), default=0)
    if stages < 2:
        raise GraphError(
            "A pipeline needs at least two stages, and this program has one. Set "
            "ipus_per_replica, or mark stages with `with ipusim.stage(n):`."
        )
    # Weights change between steps, so training cannot have two steps under way at once.
    trains = program.main.updates and any(op.settings.section is not Section.FORWARD for op in ops)
    is_usable = loop is not None and (loop.role == MICRO_BATCHES or not trains)
    count = loop.trips if loop and is_usable else 1
    if count < stages:
        option = "accumulation" if trains else "accumulation, or else device_iterations,"
        raise GraphError(
            f"Too few micro-batches for the pipeline: its {stages} stages need at least {stages}, "
            f"and there {'is' if count == 1 else 'are'} {count}. Set {option} to {stages} or more."
        )
    if len({op.settings.ipu for op in ops} - {None}) == 1:
        program.note("pipeline=True gains nothing: all stages share one IPU. Set ipus_per_replica.")
