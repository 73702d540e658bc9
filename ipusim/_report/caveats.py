"""What a report has to say of the parts of a program that it cannot know."""

from collections.abc import Iterator

from ipusim._core.options import Options
from ipusim._report.prediction import Prediction
from ipusim._report.units import format_bytes
from ipusim.ir.graph import Op
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.opaque import CALLBACKS, Opaque
from ipusim.lowering.tiles.absent_types import notes_on_types
from ipusim.lowering.tiles.coverage import runs_whole
from ipusim.lowering.tiles.walk import TileProgram
from ipusim.lowering.tiles.walk.routine import Routine

_COULD_MATTER = 0.01  # the share of all work from which an unknown part does, at its least


def unmodelled(runs: dict[Routine, int]) -> tuple[str, ...]:
    """The parts whose work is not known, and could matter."""
    least = _COULD_MATTER * next(reversed(runs)).work
    work: dict[str, int] = {}
    for routine, times in runs.items():
        for step in routine.steps:
            if _has_unknown_trips(step.op):
                part = f"the trips of the while {step.op}"
            elif step.plan.unmodelled:
                part = f"the work of {step.op}"
            else:
                continue
            once = step.plan.cycles + sum(callee.work * n for callee, n in step.callees)
            work[part] = work.get(part, 0) + times * once
    return tuple(part for part, cycles in work.items() if cycles >= least)


def notes(report: Prediction, tiles: TileProgram, options: Options) -> list[str]:
    steps = [step for routine in tiles.routines for step in routine.steps]
    ops = [step.op for step in steps if step.op]
    found = notes_on_types(op for step in steps if not step.callees and (op := step.op))
    if options.execution == "tiled":
        whole = (str(step.op) for step in steps if step.op and runs_whole(step.op, step.plan))
        if listed := "; ".join(dict.fromkeys(whole)):
            found.append(f"Tiled execution runs these ops whole, not tile by tile: {listed}.")
    for op in ops:
        if _has_unknown_trips(op):
            found.append(
                f"The trips of the while {op} are not known. It is costed as making 1, unless "
                "ipusim.settings(trips=n) says otherwise."
            )
        if isinstance(op, Opaque) and op.primitive in CALLBACKS and op.outputs:
            found.append(f"The transfers of {op} are costed, but not the host's time in it.")
    return list(dict.fromkeys([*found, *_limits(report, tiles)]))


def _has_unknown_trips(op: Op | None) -> bool:
    return isinstance(op, Loop) and op.count is None and op.settings.trips is None


def _limits(report: Prediction, tiles: TileProgram) -> Iterator[str]:
    target = report.target
    code = max(int(memory.code.max()) for memory in tiles.memory.values())
    if code > target.plain_bytes:
        yield (
            f"A tile has {format_bytes(code)} of code, but can run code only from its first "
            f"{format_bytes(target.plain_bytes)}. Write repeated layers as a loop, or outline them."
        )
    if target.ipus and (needed := report._ipus_used) > target.ipus:
        yield f"Its mesh takes {needed} IPUs, but {target.name} has only {target.ipus}."
    if not report.fits_streaming_memory:
        room = format_bytes(target.streaming_bytes * len(report.ipus))
        yield (
            f"The program keeps {format_bytes(report.remote_bytes)} in streaming memory, "
            f"of which a replica on {target.name} has {room}."
        )
