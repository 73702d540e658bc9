"""Phased execution: the parts of a model take turns on the chip."""

import dataclasses
from dataclasses import dataclass

from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Section, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program


@dataclass(frozen=True)
class NumberPhases(Pass):
    """Placement made each phase a stage. Of N, stage s now runs forward in phase s, and backward
    in phase 2 (N - 1) - s. Its update joins that phase, or with accumulation gets a later one."""

    phases: int
    accumulates: bool

    follows = ("Autodiff", "FollowPlacement")
    precedes = ("MainLoops",)

    def run(self, program: Program) -> None:
        last = max((op.settings.stage or 0 for op in program.ops()), default=0)
        if last >= self.phases:
            raise GraphError(
                f"The model is marked as {last + 1} phases or stages, but execution_phases is "
                f"{self.phases}. Set it to {last + 1}."
            )
        if last + 1 < self.phases:
            program.note(f"execution_phases is {self.phases}, but the model fills {last + 1}.")
        for graph in program.graphs():
            made: dict[Tensor, int] = {}
            for op in graph.ops:
                stage, section = op.settings.stage, op.settings.section
                phase = max((made.get(x, 0) for x in op.inputs), default=0)
                # Every update may need a scalar, such as a learning rate, so those run at once.
                is_scalar = all(x.size <= 1 for x in (*op.inputs, *op.outputs))
                if stage is not None and not (is_scalar and section is Section.UPDATE):
                    own = stage if section is Section.FORWARD else 2 * last - stage
                    if section is Section.UPDATE and (self.accumulates or phase > own):
                        own += last + 1
                    phase = max(phase, own)
                op.settings = dataclasses.replace(op.settings, phase=phase)
                made.update(dict.fromkeys(op.outputs, phase))
