"""Making a report from a prepared program."""

import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ipusim._core.options import Options, planning_choices
from ipusim._report import caveats, timeline
from ipusim._report.collectives import time_by_axis
from ipusim._report.fixes import find_fixes
from ipusim._report.ipus import describe_ipus
from ipusim._report.op_facts import Facts, facts_of, shapes_of
from ipusim._report.parts import MeshAxis, OpCost, StageCost
from ipusim._report.report import Report
from ipusim.ir.graph import Origin
from ipusim.ir.mesh import SPOKEN_AXES, size_of
from ipusim.ir.ops.composites import Composite
from ipusim.ir.program import Program
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.tiles.walk import plan_program
from ipusim.lowering.tiles.walk.ramps import FILL_AND_FLUSH
from ipusim.lowering.tiles.walk.routine import Place, Routine, Step, seen_from
from ipusim.lowering.tiles.walk.timing import Schedule, count_runs, schedule


def build_report(
    program: Program,
    target: Target,
    options: Options,
    report_with: Callable[[Options], Report] | None = None,
) -> Report:
    """`report_with` reports on the same source under other options, to predict what fixes do."""
    choices = planning_choices(options)
    tiles = plan_program(
        program, target, choices, io_tiles=options.io_tiles, ipus=options.ipus_per_replica
    )
    routines = tiles.routines
    device = schedule(routines, lambda step: step.plan.cycles)
    whole = schedule(routines, lambda s: s.plan.cycles + target.cycles(s.plan.host_seconds))
    runs = count_runs(routines)
    ops = _op_costs(routines, device, target)

    def total(field: str) -> Any:
        return sum(n * sum(getattr(step.plan, field) for step in r.steps) for r, n in runs.items())

    waiting = whole[tiles.main].cycles - device[tiles.main].cycles
    transfers = total("host_seconds")
    host_seconds = min(transfers, waiting / target.clock_hz)
    remote = (buffer for buffer in program.buffers() if buffer.space == "remote")
    steps, ipus = describe_ipus(tiles, whole, _busy_cycles(runs))
    report = Report(
        name=program.main.name,
        target=target,
        options=changed_options(options),
        replicas=program.replicas,
        samples=program.samples,
        compute_cycles=sum(op.compute_cycles for op in ops),
        exchange_cycles=sum(op.exchange_cycles for op in ops),
        sync_cycles=sum(op.sync_cycles for op in ops),
        rough_cycles=sum(op.cycles for op in ops if op.rough),
        flops=int(total("flops")),
        host_seconds=float(host_seconds),
        hidden_host_seconds=float(transfers - host_seconds),
        host_bytes=int(total("host_bytes")),
        link_bytes=int(total("link_bytes")),
        streaming_bytes=int(total("streaming_bytes")),
        remote_bytes=sum(buffer.slots * buffer.slot_bytes for buffer in remote),
        notes=tuple(program.notes),
        unmodelled=caveats.unmodelled(runs),
        library_ops=tuple(sorted({op.title for op in program.ops() if isinstance(op, Composite)})),
        mesh=_mesh_axes(program, len(ipus), target),
        collectives=time_by_axis(program, runs),
        ipus=ipus,
        stages=_stage_costs(runs),
        ops=ops,
        steps=steps,
        timeline=timeline.spans(routines, whole),
        _find_fixes=report_with and functools.partial(find_fixes, options, report_with),
    )
    notes = caveats.notes(report, tiles, options)
    return dataclasses.replace(report, notes=(*report.notes, *notes))


def _mesh_axes(program: Program, ipus: int, target: Target) -> tuple[MeshAxis, ...]:
    """The IPUs of a pipeline are neighbours, then come the mesh's axes from the last."""
    axes = []
    for position, (name, size) in enumerate(program.mesh):
        stride = ipus * size_of(program.mesh[position + 1 :])
        links = "IPU-Links" if size * stride <= target.ipus_per_rack else "gateways"
        axes.append(MeshAxis(SPOKEN_AXES.get(name, name), size, stride, links))
    return tuple(axes)


def changed_options(options: Options) -> dict[str, str]:
    # A function prints with its address, which would make equal reports differ.
    changed = options.changed().items()
    return {name: re.sub(r" at 0x[0-9a-f]+", "", repr(value)) for name, value in changed}


def _runs_of_steps(
    routines: list[Routine], schedules: dict[Routine, Schedule]
) -> Iterator[tuple[Step, Origin, int, int]]:
    """Each step under each of its origins, its runs, and those of them that the program awaits."""
    callers: dict[Routine, list[tuple[Step | None, int, int]]] = defaultdict(list)
    callers[routines[-1]].append((None, 1, 1))
    for routine in reversed(routines):
        critical = set(schedules[routine].critical)
        runs, awaited = (sum(caller[i] for caller in callers[routine]) for i in (1, 2))  # type: ignore[misc]
        outlined = any(caller and caller.origins for caller, _, _ in callers[routine])
        views = callers[routine] if outlined else [(None, runs, awaited)]
        for index, step in enumerate(routine.steps if runs else ()):
            counts = index in critical
            for callee, trips in step.callees:
                callers[callee].append((step, runs * trips, counts * awaited * trips))
            for caller, times, waits in views if step.plan.cycles else ():
                yield step, seen_from(caller, step.origin), times, counts * waits


def _op_costs(
    routines: list[Routine], schedules: dict[Routine, Schedule], target: Target
) -> tuple[OpCost, ...]:
    rows: dict[tuple[Any, ...], list[int]] = {}
    leaders: dict[tuple[Any, ...], tuple[int, Facts]] = {}  # the slowest plan of each row
    facts: dict[OpPlan, Facts] = {}
    kind: tuple[Any, ...] = ()
    last = None
    for step, origin, runs, awaited in _runs_of_steps(routines, schedules):
        plan = step.plan
        if step is not last:
            section = "recompute" if step.settings.recomputed else str(step.settings.section)
            kind, last = (timeline.name_of(step), section, step.place.ipu, plan.rough), step
            shapes = shapes_of(step)
            if plan not in facts:
                facts[plan] = facts_of(step, target)
        key = (origin, kind, shapes)
        row, own = rows.setdefault(key, [0] * 7), facts[plan]
        row[0] += runs
        row[1] += awaited * plan.compute_cycles
        row[2] += awaited * plan.exchange_cycles
        row[3] += awaited * plan.sync_cycles
        row[4] += runs * plan.cycles
        row[5] += runs * plan.flops
        row[6] += runs * own.exchange_bytes
        if key not in leaders or plan.cycles > leaders[key][0]:
            leaders[key] = plan.cycles, own

    best = target.peak_flops() / target.clock_hz
    costs = []
    for key, row in rows.items():
        origin, (name, section, ipu, rough), shapes = key
        *figures, busy, flops, moved = map(int, row)
        source, own = (origin.file, origin.line, origin.path, origin.node), leaders[key][1]
        share = round(flops / (busy * best), 4) if busy else 0.0
        items = name, *source, section, ipu, *figures, busy, flops, bool(rough)
        details = own._asdict() | {"shapes": shapes, "peak_share": share, "exchange_bytes": moved}
        costs.append(OpCost(*items, **details))
    return tuple(sorted(costs, key=lambda cost: (-cost.cycles, -cost.busy_cycles)))


def _busy_cycles(runs: dict[Routine, int]) -> Counter[Place]:
    busy: Counter[Place] = Counter()
    for routine, times in runs.items():
        for step in routine.steps:
            if step.kind != FILL_AND_FLUSH:
                busy[step.clock or step.place] += int(times * step.plan.cycles)
    return busy


def _stage_costs(runs: dict[Routine, int]) -> tuple[StageCost, ...]:
    """The work of each stage. A step that has no stage of its own has its caller's."""
    work: dict[int, Counter[int]] = defaultdict(Counter)  # by stage and IPU
    callers: dict[Routine, Counter[int | None]] = {routine: Counter() for routine in runs}
    callers[next(reversed(runs))][None] = 1
    for routine in reversed(runs):
        for step in routine.steps:
            own = step.settings.stage
            for inherited, times in callers[routine].items():
                stage = inherited if own is None else own
                if stage is not None and step.settings.section != "update":
                    work[stage][step.place.ipu] += int(times * step.plan.cycles)
                for callee, trips in step.callees:
                    callers[callee][stage] += times * trips
    costs = (StageCost(stage, *work[stage].most_common(1)[0]) for stage in sorted(work))
    return tuple(cost for cost in costs if cost.cycles)
