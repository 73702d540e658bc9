"""Placement: gives every op an IPU of its replica, and a stage.

`marks` reads what the user placed, `balance` cuts a model of which nothing is placed, and `follow`
puts the remaining ops beside their data.
"""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field

from ipusim.ir.errors import GraphError
from ipusim.ir.graph import Op
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.exchange import IpuCopy
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.placement import marks
from ipusim.ir.transforms.distribute.placement.balance import Costs, divide
from ipusim.ir.transforms.distribute.placement.follow import follow
from ipusim.ir.transforms.distribute.placement.places import Place, depth, move, place_of
from ipusim.ir.transforms.distribute.placement.scans import cut_scan

__all__ = ["Costs", "FollowPlacement", "PlaceOps"]

_UNEVEN = 1.5  # times the mean cycles of a stage
_UNROLL = "A loop is placed whole, unless it is a scan whose trips each have weights of their own."


@dataclass(frozen=True)
class PlaceOps(Pass):
    ipus: int
    costs: Costs = field(repr=False)
    pipeline: bool = False
    cuts: tuple[float, ...] = ()
    phases: int = 1  # with more than one, each phase is a stage

    precedes = ("Autodiff",)

    def run(self, program: Program) -> None:
        ops = list(program.ops())
        marks.require_ipus(ops, self.ipus)
        if self.ipus == 1 and self.phases == 1 and not self.pipeline:
            if self.cuts:
                program.note("stage_cuts has no effect on one IPU. Set ipus_per_replica.")
            return
        if self.phases > 1 and any(op.settings.phase is not None for op in ops):
            for op in ops:
                op.settings = dataclasses.replace(op.settings, stage=op.settings.phase)
        marked = [op for op in ops if marks.is_marked(op)]
        names_ipus = any(map(place_of, marked))
        if not marked:
            self._cut(program)
        elif self.cuts:
            raise GraphError(
                f"stage_cuts places a model automatically, but {marked[0]} is placed by hand. "
                "Use one or the other."
            )
        else:
            self._read_marks(program)
        FollowPlacement().run(program)
        if not names_ipus:
            self._tell_of_idle_ipus(program, is_automatic=not marked)

    def _cut(self, program: Program) -> None:
        parts = len(self.cuts) + 1 if self.cuts else self.phases if self.phases > 1 else self.ipus
        stages = divide(program.main, parts, self.costs, self.cuts)
        trips: dict[Op, Counter[Place]] = {}
        for stage, ops in enumerate(stages):
            for op in ops:
                trips.setdefault(op, Counter())[Place(stage, stage % self.ipus)] += 1
        for op, places in trips.items():
            move(op, next(iter(places)))
        for op, places in trips.items():
            if isinstance(op, Loop) and len(places) > 1 and op in program.main.ops:
                for runs in cut_scan(program, op, list(places.values())).values():
                    for run, place in zip(runs, places, strict=True):
                        move(run, place if place_of(run) else None)
        if len(stages) == parts > 1:
            self._tell_of_long_loop(program, [op for op in program.main.ops if place_of(op)], parts)

    def _tell_of_long_loop(self, program: Program, ops: list[Op], parts: int) -> None:
        loop = max((op for op in ops if isinstance(op, Loop)), key=self.costs.of, default=None)
        if loop and self.costs.of(loop) * parts > _UNEVEN * sum(map(self.costs.of, ops)):
            program.note(f"The stages are uneven: {loop} is more than a stage's share. {_UNROLL}")

    def _read_marks(self, program: Program) -> None:
        marks.refuse_omissions(program)
        in_stages = self.pipeline or self.phases > 1
        if in_stages:
            for graph in program.graphs():
                marks.drop_copies(graph)
        ops = list(program.ops())
        if self.pipeline or any(marks.is_marked(op) and not place_of(op) for op in ops):
            marks.require_every_stage(ops)
        marks.give_stages_ipus(ops, self.ipus, self.pipeline)
        for op in (op for op in ops if isinstance(op, IpuCopy)):
            move(op, Place(op.settings.stage, op.source))
        if in_stages:
            if all(op.settings.stage is None for op in ops):
                marks.infer_stages(program.main, self.ipus)
            marks.give_ipus_stages(program)
        if self.pipeline:
            marks.require_rising_stages(program.main)

    def _tell_of_idle_ipus(self, program: Program, is_automatic: bool) -> None:
        used = len({op.settings.ipu for op in program.ops()} - {None})
        is_free = is_automatic and not self.cuts
        advice = _UNROLL if is_free else "Make more stages, or lower ipus_per_replica."
        if 0 < used < self.ipus:
            program.note(
                f"Only {used} of the {self.ipus} IPUs of a replica have work: the model has too "
                f"few stages. {advice}"
            )


@dataclass(frozen=True)
class FollowPlacement(Pass):
    """Places what other passes have added, if anything is placed."""

    follows = ("PlaceOps",)

    def run(self, program: Program) -> None:
        if places := set(filter(None, map(place_of, program.ops()))):
            follow(program.main, min(places, key=depth))
