"""Pipelining: stages, and host transfers, work on different micro-batches at the same time.

`stages` and `overlap` divide the innermost main loop into cells, and `schedule` writes out the
fill, the steady state and the flush, with `stashes` for the values that wait.
"""

from dataclasses import dataclass
from typing import Literal

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.main_loops import MICRO_BATCHES, STEPS
from ipusim.ir.transforms.pipelining.accumulators import SplitAccumulators
from ipusim.ir.transforms.pipelining.overlap import prefetch_across_trips, separate_transfers
from ipusim.ir.transforms.pipelining.schedule import Cell, Label, Schedule, Unit
from ipusim.ir.transforms.pipelining.stages import Stages, open_calls
from ipusim.ir.transforms.pipelining.stashes import Stashes

__all__ = ["PIPELINE", "Pipeline", "SplitAccumulators"]

PIPELINE = "pipeline"  # the role of a pipeline's steady loop


@dataclass(frozen=True)
class Pipeline(Pass):
    """Follows the main loops and placement."""

    stages: bool = True
    overlap: Literal["just_in_time", "inner_loop", "all_loops"] = "just_in_time"
    remote_stashes: bool = False

    def run(self, program: Program) -> None:
        loops = {
            op.attrs["role"]: (graph, op)
            for graph in program.graphs()
            for op in graph.ops
            if op.kind == "loop"
        }
        graph, loop = loops.get(MICRO_BATCHES) or loops.get(STEPS) or (program.main, None)
        if self.stages:
            _require_depth(program, loop)
        if loop is None:
            program.note(
                f'overlap_io="{self.overlap}" has no effect: a call has one micro-batch, so there '
                "is nothing to overlap with. Set accumulation or device_iterations."
            )
            return
        self._rewrite(program, graph, loop)
        if self.overlap == "all_loops" and STEPS in loops and MICRO_BATCHES in loops:
            outer = loops[STEPS][1]
            rewrite(
                program.main, lambda e, op: prefetch_across_trips(e, op) if op is outer else None
            )

    def _rewrite(self, program: Program, graph: Graph, loop: Op) -> None:
        body = loop.attrs["body"]
        if self.stages:
            open_calls(body)
            cells, labels = Stages(loop).cells()
        else:
            e = Emitter(body)
            made = body.producers()
            body.outputs = [x if x in made else e.op("identity", x) for x in body.outputs]
            whole = Cell(0, Unit(loop.settings.ipu))
            cells, labels = dict.fromkeys(body.ops, whole), {whole: Label(body.name)}
        if self.overlap != "just_in_time" and not separate_transfers(body, cells):
            program.note(f'overlap_io="{self.overlap}" has no effect: no loop meets the host.')
            if not self.stages:
                return
        schedule = Schedule(loop, cells, labels, Stashes(self.remote_stashes))
        role = PIPELINE if self.stages else loop.attrs["role"]

        def replace(e: Emitter, op: Op) -> list[Tensor] | None:
            return schedule.emit(e, role) if op is loop else None

        rewrite(graph, replace)


def _require_depth(program: Program, loop: Op | None) -> None:
    ops = list(program.ops())
    stages = 1 + max((op.settings.stage or 0 for op in ops), default=0)
    if stages < 2:
        raise GraphError(
            "A pipeline needs at least two stages, and this program has one. Set "
            "ipus_per_replica, or mark stages with `with ipusim.stage(n):`."
        )
    # Weights change between steps, so training cannot have two steps under way at once.
    trains = program.main.updates and any(op.settings.section is not Section.FORWARD for op in ops)
    is_usable = loop is not None and (loop.attrs["role"] == MICRO_BATCHES or not trains)
    count = loop.attrs["count"] if loop and is_usable else 1
    if count < stages:
        option = "accumulation" if trains else "accumulation, or else device_iterations,"
        raise GraphError(
            f"Too few micro-batches for the pipeline: its {stages} stages need at least {stages}, "
            f"and there {'is' if count == 1 else 'are'} {count}. Set {option} to {stages} or more."
        )
    if len({op.settings.ipu for op in ops} - {None}) == 1:
        program.note("pipeline=True gains nothing: all stages share one IPU. Set ipus_per_replica.")
