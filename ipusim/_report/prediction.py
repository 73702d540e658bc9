"""The figures of a report, apart from the ways to show and store them."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Literal

import ipusim._report.popvision as popvision
import ipusim._report.purposes as purposes
from ipusim._report.parts import (
    AxisTime,
    Fix,
    IpuReport,
    LiveTensor,
    MeshAxis,
    OpCost,
    Span,
    StageCost,
    StepRow,
)
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Origin
from ipusim.lowering.tiles.targets import Target

Verdict = Literal["fits", "tight", "overflows", "unknown"]

# docs/accuracy.md derives these from the model's errors.
TIGHT = 0.1  # of a tile, on either side of its size
_TIME_ERROR, _ROUGH_ERROR = 1.2, 2.0

_GROUPS: dict[str, Callable[[OpCost], str]] = {
    "op": lambda op: op.kind,
    "module": lambda op: op.module,
    "line": lambda op: str(Origin(op.file, op.line, node=op.node)) or op.module,
    "section": lambda op: op.section,
}
_MEMORY_GROUPS = ("purpose", "module")


@dataclass(frozen=True, kw_only=True, repr=False)
class Prediction:
    """A field that is added, here or in a row, needs a default, so that older files open."""

    name: str
    target: Target
    options: dict[str, str]  # those that differ from their defaults
    replicas: int
    samples: int | None

    compute_cycles: int
    exchange_cycles: int
    sync_cycles: int
    rough_cycles: int
    flops: int
    host_seconds: float  # that the device waits for
    hidden_host_seconds: float  # that pass while it works

    host_bytes: int
    link_bytes: int
    streaming_bytes: int  # moved to and from streaming memory
    remote_bytes: int  # kept there

    notes: tuple[str, ...]
    unmodelled: tuple[str, ...] = ()  # the parts whose work is not known, and could matter
    library_ops: tuple[str, ...] = ()  # that were recognised, and costed as the library runs them
    mesh: tuple[MeshAxis, ...] = ()  # over which `replicas` lie, if the program is partitioned
    collectives: tuple[AxisTime, ...] = ()  # the slowest axis first
    ipus: tuple[IpuReport, ...]
    stages: tuple[StageCost, ...]
    ops: tuple[OpCost, ...]  # costliest first
    steps: tuple[StepRow, ...]
    timeline: tuple[Span, ...]

    _find_fixes: Callable[[Prediction], tuple[Fix, ...]] | None = field(default=None, compare=False)

    @property
    def fits(self) -> bool:
        """No tile of any IPU overflows."""
        return self.peak_tile_bytes <= self.target.bytes_per_tile

    @property
    def compilation(self) -> SimpleNamespace:
        """As in PopVision: `.tiles[i].memory.total.excludingGaps`."""
        return popvision.compilation(self.ipus)

    @property
    def execution(self) -> SimpleNamespace:
        """As in PopVision: `.totalCycles.total`."""
        return popvision.execution(self.cycles)

    @property
    def margin_bytes(self) -> int:
        """What the fullest tile has to spare, which is negative if it overflows."""
        return self.target.bytes_per_tile - self.peak_tile_bytes

    @property
    def margin(self) -> float:
        """`margin_bytes`, as a share of a tile."""
        return self.margin_bytes / self.target.bytes_per_tile

    @property
    def verdict(self) -> Verdict:
        """`fits`, allowing for the model's error and for what it does not know."""
        if self.margin < -TIGHT or not self.fits_streaming_memory:
            return "overflows"
        if self.unmodelled and self.fits:
            return "unknown"
        return "fits" if self.margin >= TIGHT else "tight"

    @property
    def seconds_range(self) -> tuple[float, float]:
        """Where the time on hardware should lie. With an unmodelled part it has no upper end."""
        rough = self.rough_cycles / self.target.clock_hz
        rest = self.seconds - rough
        most = math.inf if self.unmodelled else rest * _TIME_ERROR + rough * _ROUGH_ERROR
        return rest / _TIME_ERROR + rough / _ROUGH_ERROR, most

    @property
    def peak_tile_bytes(self) -> int:
        """The fullest tile at its fullest moment."""
        return self.fullest_ipu.peak_tile_bytes

    @property
    def cycles(self) -> int:
        """Device cycles of one call or step, without host transfers."""
        return self.compute_cycles + self.exchange_cycles + self.sync_cycles

    @property
    def seconds(self) -> float:
        """Time of one call or step, with the host transfers that are not overlapped."""
        return self.cycles / self.target.clock_hz + self.host_seconds

    @functools.cached_property
    def fullest_ipu(self) -> IpuReport:
        return max(self.ipus, key=lambda ipu: ipu.peak_tile_bytes)

    @property
    def _is_fullest_tile_io(self) -> bool:
        first = self.target.tiles - int(self.options.get("io_tiles", 0))
        return self.fullest_ipu.fullest_tile >= first

    @property
    def always_live_bytes(self) -> int:
        """Variables, constants and code, summed over all tiles."""
        return sum(sum(ipu.always_live_bytes) for ipu in self.ipus)

    @property
    def total_bytes(self) -> int:
        """The sum of every tile's own peak."""
        return sum(sum(ipu.tile_bytes) for ipu in self.ipus)

    @property
    def code_bytes(self) -> int:
        """Control, vertex and exchange code, and the stack, summed over all tiles."""
        uses = (use for ipu in self.ipus for use in ipu.memory)
        return sum(use.total for use in uses if use.category.endswith(("_code", "stack")))

    @property
    def stash_bytes(self) -> int:
        return sum(ipu.stash_bytes for ipu in self.ipus)

    @property
    def fits_streaming_memory(self) -> bool:
        return self.remote_bytes <= self.target.streaming_bytes * len(self.ipus)

    @property
    def samples_per_second(self) -> float | None:
        """Over all replicas; None if the program does not say what a sample is."""
        return self.samples / self.seconds if self.samples and self.seconds else None

    @property
    def flops_per_second(self) -> float:
        """Of one replica, over its device cycles."""
        return self.flops * self.target.clock_hz / self.cycles if self.cycles else 0.0

    @property
    def rough_share(self) -> float:
        """The share of `cycles` from ops that have no cost model of their own."""
        return self.rough_cycles / self.cycles if self.cycles else 0.0

    @property
    def rough_ops(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op.kind for op in self.ops if op.rough))

    @property
    def bubble(self) -> float:
        """The share of `cycles` for which even the busiest IPU waits."""
        busiest = max(ipu.busy_cycles for ipu in self.ipus)
        return max(0.0, 1 - busiest / self.cycles) if self.cycles else 0.0

    @property
    def ipu_utilisation(self) -> tuple[float, ...]:
        """For each IPU, the share of `cycles` in which it works or exchanges."""
        return tuple(min(1.0, ipu.busy_cycles / max(1, self.cycles)) for ipu in self.ipus)

    @property
    def utilisation(self) -> float:
        """The mean over the IPUs in use."""
        return sum(self.ipu_utilisation) / len(self.ipus)

    @property
    def pod_utilisation(self) -> float:
        """The mean over all the target's IPUs, of which some may stand idle."""
        return self.utilisation * self._ipus_used / self._ipus_in_all

    @property
    def _ipus_in_all(self) -> int:
        return max(self._ipus_used, self.target.ipus or 0)

    @property
    def _ipus_used(self) -> int:
        return self.replicas * len(self.ipus)

    @property
    def slowest_stage(self) -> int | None:
        return max(self.stages, key=lambda stage: stage.cycles).stage if self.stages else None

    @functools.cached_property
    def fixes(self) -> tuple[Fix, ...]:
        """Changes of options that lower the peak of a program that does not fit, best first.

        Each is found by making another report, so this takes a while. A loaded report has none.
        """
        return self._find_fixes(self) if self._find_fixes and not self.fits else ()

    def live_at(self, step: int | None = None) -> tuple[LiveTensor, ...]:
        """All that fills the fullest tile of a step's IPU then, largest first. By default the step
        is the program's peak."""
        if step is None:
            ipu, step = self.fullest_ipu, self.fullest_ipu.peak_step
            total = ipu.peak_tile_bytes
        elif 0 <= step < len(self.steps):
            ipu, total = self.ipus[self.steps[step].ipu], self.steps[step].live_bytes
        else:
            raise Error(f"There is no step {step!r}: the report has {len(self.steps):,}, from 0.")
        tensors, lifetimes = ipu.known_tensors()
        live = [tensors[n] for n, first, last in lifetimes if first <= step <= last]
        live += ipu.overheads
        if (rest := total - sum(tensor.tile_bytes for tensor in live)) > 0:
            row = self.steps[step]
            name, purpose = f"working memory of {row.kind}", purposes.PLAN
            if not ipu.lifetimes:
                name = purpose = purposes.UNKNOWN
            live.append(LiveTensor(name, "", "temporary", row.source, rest, 0, purpose=purpose))
        return tuple(sorted(live, key=lambda tensor: -tensor.tile_bytes))

    def memory_by(self, group: Literal["purpose", "module"]) -> dict[str, int]:
        """`peak_tile_bytes`, shared out and sorted with the largest first."""
        if group not in _MEMORY_GROUPS:
            raise Error(f"Cannot group memory by {group!r}. {suggest(group, _MEMORY_GROUPS)}")
        totals: Counter[str] = Counter()
        for tensor in self.live_at():
            totals[getattr(tensor, group) or f"({tensor.purpose})"] += tensor.tile_bytes
        return dict(totals.most_common())

    def cycles_by(self, group: Literal["op", "module", "line", "section"]) -> dict[str, int]:
        """`cycles`, shared out and sorted with the costliest first."""
        if group not in _GROUPS:
            raise Error(f"Cannot group cycles by {group!r}. {suggest(group, _GROUPS)}")
        totals: Counter[str] = Counter()
        for op in self.ops:
            totals[_GROUPS[group](op) or "(unknown)"] += op.cycles
        return {name: cycles for name, cycles in totals.most_common() if cycles}
