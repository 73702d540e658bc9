"""The time that collectives take along each axis of the mesh."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from ipusim._report.parts import AxisTime
from ipusim.ir.graph import Op
from ipusim.ir.mesh import REPLICAS, SPOKEN_AXES, Mesh
from ipusim.ir.ops.exchange import Grouped, Permute
from ipusim.ir.program import Program
from ipusim.lowering.tiles.walk.routine import Routine


def time_by_axis(program: Program, runs: Mapping[Routine, int]) -> tuple[AxisTime, ...]:
    """Replicas without a mesh are one axis. Each is timed on the IPU that it holds up longest."""
    mesh = program.mesh or ((REPLICAS, program.replicas),)
    cycles: dict[str, Counter[int]] = defaultdict(Counter)
    sent: Counter[str] = Counter()
    for routine, times in runs.items():
        for step in routine.steps:
            if step.op and (axis := _axis_of(step.op, mesh)):
                cycles[axis][step.place.ipu] += int(times * step.plan.cycles)
                sent[axis] += int(times * step.plan.link_bytes)
    rows = (AxisTime(axis, max(by_ipu.values()), sent[axis]) for axis, by_ipu in cycles.items())
    return tuple(sorted(rows, key=lambda row: -row.cycles))


def _axis_of(op: Op, mesh: Mesh) -> str:
    if isinstance(op, Grouped):
        return _crossed([op.groups[0]], mesh)
    return _crossed(op.pairs, mesh) if isinstance(op, Permute) and op.pairs else ""


def _crossed(groups: Iterable[tuple[int, ...]], mesh: Mesh) -> str:
    places = np.unravel_index(np.array(list(groups)), [size for _, size in mesh])
    axes = zip(mesh, places, strict=True)
    crossed = [name for (name, _), along in axes if np.ptp(along, axis=1).any()]
    return " x ".join(SPOKEN_AXES.get(name, name) for name in crossed)
