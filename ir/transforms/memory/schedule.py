"""Fixes the order in which ops run."""

from dataclasses import dataclass

from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.scheduler import schedule


@dataclass(frozen=True)
class Schedule(Pass):
    follows = ("MainLoops", "Pipeline", "InsertIpuCopies", "UseIoTiles")

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            schedule(graph)
