"""Composite ops: finding a library's ops in a program, however they are spelt.

`probes` runs ops on a few sample values, and `functions` says which function those values belong
to. `forward` and `dropout` mark out the ops of each, and `gradients` those of a backward pass that
JAX has already written. `regions` wraps them up, and `kept` knows what a backward pass reads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.ops.composites import Composite
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.composites.forward import Finder
from ipusim.ir.transforms.simplify.composites.gradients import fuse_gradients
from ipusim.ir.transforms.simplify.composites.loops import repeat_in_backward_loops, return_fills
from ipusim.ir.transforms.simplify.composites.regions import Region, Survey, share_bodies
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.transforms.simplify.trim_loops import TrimLoops

__all__ = ["OpenComposites", "Recognise", "RecogniseGradients", "recognise"]


@dataclass(frozen=True)
class RecogniseGradients(Pass):
    """It needs the whole forward op, even one whose result nothing reads, such as a loss's."""

    precedes = ("Prune", "Recognise")

    def run(self, program: Program) -> None:
        if any(op.settings.section is Section.BACKWARD for op in program.ops()):
            for graph in _own_graphs(program):
                return_fills(graph)
            finder, graphs = Finder(), list(_own_graphs(program))
            stacked = repeat_in_backward_loops(graphs, finder)
            for graph in graphs:
                fuse_gradients(graph, finder, stacked)
            TrimLoops().run(program)


@dataclass(frozen=True)
class Recognise(Pass):
    """With `named_only`, it finds only the ops that are one node of an ONNX model."""

    named_only: bool = False

    precedes = ("PlaceOps", "Autodiff")

    def run(self, program: Program) -> None:
        finder = Finder(self.named_only)
        for graph in _own_graphs(program):
            recognise(graph, finder)
        share_bodies(program.graphs())


def recognise(graph: Graph, finder: Finder | None = None) -> list[Region]:
    """Replace the library ops of one graph by composite ops."""
    survey = Survey(graph)
    regions = (finder or Finder()).regions(survey, is_final=True)
    for region in regions:
        statistics = [
            y
            for op in region.ops
            for y in op.outputs
            if y.size < region.source.size and y in survey.varying(region)
        ]
        survey.fuse(region, region.source, statistics)
    if regions:
        prune(graph)
    return regions


def _own_graphs(program: Program) -> Iterator[Graph]:
    """Callers first, and none that lies in a composite op by the time that it is reached."""
    reached = [program.main]
    seen = set(reached)
    for graph in reached:
        yield graph
        below = (g for op in graph.ops if not isinstance(op, Composite) for g in op.subgraphs)
        reached += [g for g in dict.fromkeys(below) if g not in seen]
        seen.update(reached)


@dataclass(frozen=True)
class OpenComposites(Pass):
    """Puts the ops of each body in the place of its composite op."""

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if any(isinstance(op, Composite) for op in graph.ops):
                rewrite(graph, _open)


def _open(e: Emitter, op: Op) -> Sequence[Tensor] | None:
    return e.inline(op.body, op.inputs) if isinstance(op, Composite) else None
