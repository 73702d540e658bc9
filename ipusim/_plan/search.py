"""Choosing which candidates to report on, within a budget that depends only on the program."""

import dataclasses
import functools
import math
import sys
import time
import traceback
from collections.abc import Callable

import numpy as np

from ipusim._core.collector import paused_collector
from ipusim._core.functions import DOUBTFUL_BATCH
from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim._plan.estimate import Floats, Guesses, Probe
from ipusim._plan.results import NoPlanError, Plan, Plans
from ipusim._plan.sizes import Sizes
from ipusim._plan.space import SEARCHED, SETTINGS, Problem, Space, divisors
from ipusim._report import Report
from ipusim._report.prediction import TIGHT
from ipusim._report.units import format_bytes, format_seconds
from ipusim.ir.errors import Error

Progress = bool | Callable[[str], object]

# A report takes time in proportion to its steps. By default a search makes as many as would have
# this many steps in all, were they as short as the first. A pipelined one has about twice as many.
_STEPS_IN_ALL = 50_000
_FEWEST_TRIALS, _AMPLE_TRIALS, _MOST_TRIALS = 3, 20, 120
# Beyond the budget, this many trials may go to finding anything at all that fits.
_RESCUE_TRIALS = 6
_STEPS_OF_TRACING = 800  # as which the rest of a trial's work counts, at most
_PIPELINED_STEPS = 3  # exploring stops when reports have had this many times those steps
_IO_TILE_GRAIN = 32
_MOST_IPUS, _LARGER_SEARCHES = 1024, 3  # to say how many IPUs would do
_PROBED_MICRO_BATCH = 4
_UNEVEN = 1.08  # the load of an IPU over the mean, from which moving the cuts is worth a trial
_SMALLEST_GAIN = 1e-4  # in speed, that makes a trial worth its time
_LEANER, _LEANER_ROUNDS = 0.8, 4  # the share of memory that each slower alternative aims for


class Search:
    def __init__(
        self, problem: Problem, prepare: Callable[..., Prepared], progress: Progress
    ) -> None:
        self.problem, self._prepare = problem, prepare
        self._say = progress if callable(progress) else _Console() if progress else lambda _: None
        self._tried: dict[str, Plan | Exception] = {}
        self._steps_left = np.inf

    def run(self, trials: int | None) -> Plans:
        budget, room = self._find_one(trials), float(self.problem.target.bytes_per_tile)
        self._prefetch()
        if (leader := self._leader(room)) and leader.report.margin < TIGHT:
            self._explore((1 - TIGHT) * room, len(self._tried) + max(1, budget // 8))
        self._move_cuts(min(budget - len(self._tried), max(1, budget // 12)))
        self._simplify(min(budget - len(self._tried), budget // 12))
        # What is left of the budget goes to slower plans that need less memory.
        for rounds_left in range(min(_LEANER_ROUNDS, budget - len(self._tried)), 0, -1):
            leader = self._leader(room)
            room = _LEANER * leader.report.peak_tile_bytes if leader else 0
            if room:
                self._explore(room, len(self._tried) + (budget - len(self._tried)) // rounds_left)
        plans = Plans.best_of(self._plans())
        if not plans:
            raise self._blocked()
        if isinstance(self._say, _Console):
            self._say.finish(f"Made {len(self._tried)} reports")
        return plans

    def _find_one(self, trials: int | None, probe: Probe | None = None) -> int:
        """Spend most of the budget, which is returned, on the fastest plan that fits."""
        self._space = Space(self.problem)
        if not len(self._space):
            raise NoPlanError(self._explain_empty_space())
        self._say(f"Planning over {len(self._space):,} combinations of options")
        self._found = probe = probe or self._probe()
        self._space.keep_possible(probe.sizes)
        steps = max(1, len(probe.report.steps))
        size = _STEPS_IN_ALL // (steps + min(2 * steps, _STEPS_OF_TRACING))
        budget = trials or min(max(size, _FEWEST_TRIALS), _MOST_TRIALS)
        self._guesses = Guesses(self._space, probe)
        self._open = np.ones(len(self._space), dtype=bool)
        self._steps_left = np.inf if trials else _STEPS_IN_ALL * _PIPELINED_STEPS
        if budget >= _AMPLE_TRIALS and not self.problem.kept and probe.report.fits:
            self._try(self.problem.base)  # so that no plan is worse than doing nothing
        room = self.problem.target.bytes_per_tile
        self._explore(room, budget // 4)
        self._look_elsewhere(room, budget // 4)
        self._explore(room, budget - budget // 4)
        self._rescue()
        return budget

    def _look_elsewhere(self, room: float, trials: int) -> None:
        """Guesses are poor across the divide between a pipeline and none, so try both sides."""
        leader, was_open = self._leader(room), self._open
        if leader and "weights" in leader.options.offload:
            other = self._space["pipeline"] != leader.options.pipeline
            self._open = was_open & other
            self._explore(room, len(self._tried) + trials)
            self._open |= was_open & ~other

    def _prefetch(self) -> None:
        """Give the fastest plan IO tiles, if it streams layers and they can hold one."""
        target, leader = self.problem.target, self._leader(self.problem.target.bytes_per_tile)
        if leader and "weights" in leader.options.offload and "io_tiles" not in self.problem.kept:
            layer = self._found.sizes.layer / leader.options.tensor_parallel
            tiles = _IO_TILE_GRAIN * math.ceil(
                1.2 * layer / (_IO_TILE_GRAIN * target.bytes_per_tile)
            )
            if 0 < tiles <= target.tiles // 4:
                self._try(dataclasses.replace(leader.options, io_tiles=tiles))

    def _plans(self) -> list[Plan]:
        return [outcome for outcome in self._tried.values() if isinstance(outcome, Plan)]

    def _leader(self, room: float) -> Plan | None:
        """The fastest plan within this many bytes a tile."""
        fitting = [p for p in self._plans() if p.fits and p.report.peak_tile_bytes <= room]
        return min(fitting, key=Plan.rank, default=None)

    def _try(self, options: Options) -> Plan | Exception:
        key = repr(options)
        if key not in self._tried:
            try:
                with paused_collector():
                    self._prepared = self._prepare(options)
                    report = self._prepared.report
                self._steps_left -= len(report.steps)
                copies = self.problem.copies(options.replicas, report._ipus_used)
                outcome: Plan | Exception = Plan(options, report, max(1, int(copies)))
                verdict = _described(report)
            except (Error, TypeError, ValueError) as error:
                # JAX raises the last two for a function that takes only one batch size.
                outcome, verdict = error, f"refused: {str(error).splitlines()[0]}"
                traceback.clear_frames(error.__traceback__)
            self._tried[key] = outcome
            self._say(f"{len(self._tried):3}: {verdict}  {key}")
        return self._tried[key]

    def _probe(self) -> Probe:
        """Report on the program in its plainest form, from which the first guesses are made."""
        problem, space = self.problem, self._space
        defaults = {name: getattr(Options(), name) for name in (*SEARCHED, "stage_cuts")}
        plain = dataclasses.replace(problem.base, **defaults)
        small = max(size for size in divisors(problem.batch) if size <= _PROBED_MICRO_BATCH)
        refusals = []
        # A program that places its own ops, or whose batch cannot be split, refuses the first.
        for depth in np.unique([1, *space["ipus_per_replica"]]).tolist():
            for size in dict.fromkeys((small, problem.batch)):
                trips = problem.batch // size
                changes = {"accumulation": trips, "ipus_per_replica": depth}
                outcome = self._try(dataclasses.replace(plain, **changes))
                if isinstance(outcome, Exception):
                    refusals.append(outcome)
                    continue
                is_doubtful = any(note.startswith(DOUBTFUL_BATCH) for note in outcome.report.notes)
                if is_doubtful and not problem.kept.keys() & {"replicas", "accumulation"}:
                    self._tried[repr(outcome.options)] = Error("It may change the results.")
                    self._say("The function mixes samples, so the batch stays whole")
                    continue
                self._allow_for_mesh(outcome.report.replicas)
                if any(getattr(outcome.options, k) != v for k, v in problem.kept.items()):
                    self._tried[repr(outcome.options)] = Error("It changes an option that is set.")
                space.keep(space["ipus_per_replica"] >= len(outcome.report.ipus))
                if outcome.report.stages and "ipus_per_replica" not in problem.kept:
                    # IPUs beyond a model's own stages would stand idle.
                    stages = max(depth, outcome.report.stages[-1].stage + 1)
                    space.keep(space["ipus_per_replica"] <= stages)
                if size != small:
                    space.keep(space["micro_batch"] == size)
                if not len(space):
                    raise refusals[0] if refusals else NoPlanError(self._explain_empty_space())
                sizes = Sizes.of(self._prepared.source, self._prepared.program, size, trips)
                return Probe(outcome.report, sizes, size, trips)
        raise refusals[-1]

    def _allow_for_mesh(self, devices: int) -> None:
        """Each IPU that the options ask for is this many, under the model's own shardings."""
        problem, space = self.problem, self._space
        if devices > problem.ipus and (problem.target.ipus or problem.ipus > 1):
            raise NoPlanError(
                f"No plan fits {_ipus(problem)}: the model's own mesh takes {devices}. Allow more "
                "IPUs, or use a smaller mesh."
            )
        used = space["replicas"] * space["tensor_parallel"] * space["ipus_per_replica"]
        space.keep(used <= max(1, problem.ipus // devices))

    def _visit(self, index: int) -> None:
        self._open[index] = False
        outcome = self._try(self._space.options(index))
        room = self.problem.target.bytes_per_tile
        if isinstance(outcome, Plan) and outcome.report.fits_streaming_memory:
            seconds = outcome.report.seconds / outcome.copies
            self._guesses.correct(index, seconds, outcome.report.peak_tile_bytes)
        else:
            self._guesses.correct(index, None, 2 * room)  # so that its like are avoided

    def _explore(self, room: float, until: int) -> None:
        """Try the candidates that promise most speed within `room` bytes a tile."""
        caution = 1
        while len(self._tried) < until and self._open.any():
            if self._steps_left < 0 and self._leader(self.problem.target.bytes_per_tile):
                return
            seconds, tile_bytes = self._guesses.logs
            deviation = self._guesses.deviation
            chance = _normal_cdf((np.log(room) - tile_bytes) / deviation)
            if leader := self._leader(room):
                lead = (
                    np.log(max(leader.report.seconds / leader.copies, 1e-9)) - seconds
                ) / deviation
                # With few trials left there is no time to learn from one that overflows.
                daring = chance ** (1 + 2 / (until - len(self._tried)))
                promise = daring * deviation * _mean_excess(lead)
            else:
                promise = chance**caution * np.exp(seconds.min() - seconds)
                caution += 1
            index = int(np.argmax(promise * self._open))
            if promise[index] * self._open[index] < (_SMALLEST_GAIN if leader else 1e-12):
                return
            self._visit(index)

    def _rescue(self) -> None:
        """If nothing fits yet, try whatever should need least memory."""
        room = self.problem.target.bytes_per_tile
        for attempt in range(_RESCUE_TRIALS):
            if self._leader(room) or not self._open.any():
                return
            if attempt % 2 == 0:
                self._explore(room, len(self._tried) + 1)
            else:
                self._visit(int(np.argmin(np.where(self._open, self._guesses.logs[1], np.inf))))

    def _move_cuts(self, trials: int) -> None:
        """Move work off the slowest stage of a fast pipeline, or off its overflowing IPU."""
        room = self.problem.target.bytes_per_tile
        if "stage_cuts" in self.problem.kept:
            return
        leader = self._leader(room)
        slowest = 1.1 * leader.report.seconds if leader else np.inf
        near = [
            plan
            for plan in self._plans()
            if len(plan.report.ipus) > 1
            and plan.report.seconds <= slowest
            and np.mean([ipu.peak_tile_bytes for ipu in plan.report.ipus]) < room
        ]
        plan: Plan | Exception | None = min(near, key=lambda p: p.report.seconds, default=None)
        for _ in range(trials):
            if not isinstance(plan, Plan) or not (cuts := _better_cuts(plan.report)):
                return
            plan = self._try(dataclasses.replace(plan.options, stage_cuts=cuts))

    def _simplify(self, trials: int) -> None:
        """See whether the fastest plan does as well without each of its options."""
        room, free = self.problem.target.bytes_per_tile, set(SETTINGS) - self.problem.kept.keys()
        if not (leader := self._leader(room)):
            return
        changed = [name for name in leader.options.changed() if name in free]
        for name in changed[: max(0, trials)]:
            self._try(dataclasses.replace(leader.options, **{name: getattr(Options(), name)}))
            leader = self._leader(room) or leader

    def _explain_empty_space(self) -> str:
        problem = self.problem
        kept = ", ".join(f"{k}={v!r}" for k, v in problem.kept.items() if k in SEARCHED)
        return (
            f"No plan exists for a batch of {problem.batch} on {_ipus(problem)}"
            + (f" with {kept}" if kept else "")
            + ". Replicas x accumulation x batch_serialization must divide the batch, replicas x "
            "ipus_per_replica must not exceed the IPUs, and a pipeline needs a micro-batch a stage."
        )

    def _blocked(self) -> NoPlanError:
        problem = self.problem
        start = f"No plan fits {_ipus(problem)} of {problem.target.name}"
        if not self._plans():
            return NoPlanError(f"{start}: every one was refused. {[*self._tried.values()][-1]}")
        closest = min(self._plans(), key=lambda plan: plan.report.peak_tile_bytes)
        report = closest.report
        if report.fits:
            cause = f"streaming memory cannot hold the {format_bytes(report.remote_bytes)} it needs"
        else:
            ipu = report.fullest_ipu
            cause = f"tile memory blocks all {len(self._plans())} that were tried"
            if ipu.always_live_bytes[ipu.fullest_tile] > problem.target.bytes_per_tile:
                cause += ", since weights, optimizer state and code alone overflow it"
        return NoPlanError(
            f"{start}: {cause}. {self._enough_ipus()}\n"
            f"The closest is {closest.options}:\n{report.overflow_message()}",
            closest,
        )

    def _enough_ipus(self) -> str:
        """Searches briefly on twice as many, and so on."""
        problem = self.problem
        chip, ipus, searches = dataclasses.replace(problem.target, ipus=None), problem.ipus, 0
        while (ipus := 2 * ipus) <= _MOST_IPUS and searches < _LARGER_SEARCHES:
            larger = dataclasses.replace(problem, target=chip, ipus=ipus)
            space = Space(larger)
            space.sizes = self._found.sizes
            if not len(space) or space.least_bytes().min() > chip.memory_bytes:
                continue
            search = Search(larger, functools.partial(self._prepare, target=chip), self._say)
            searches += 1
            search._find_one(1, self._found)
            if found := search._leader(chip.bytes_per_tile):
                return f"{found.ipus} IPUs would do, with {found.options}."
        return f"None was found for up to {ipus // 2} IPUs. Use a narrower type or a smaller model."


def _described(report: Report) -> str:
    figures = f"{format_seconds(report.seconds)}, {format_bytes(report.peak_tile_bytes)}"
    if not report.fits:
        purpose, nbytes = next(iter(report.memory_by("purpose").items()))
        return f"{figures} (does not fit; {purpose} {format_bytes(nbytes)})"
    if not report.fits_streaming_memory:
        return f"{figures} (overflows streaming memory)"
    return figures if report.verdict == "fits" else f"{figures} ({report.verdict})"


def _better_cuts(report: Report) -> tuple[float, ...]:
    """Cuts that even out the IPUs' time or, if one overflows, their memory."""
    forward = np.zeros(len(report.ipus))
    for op in (op for op in report.ops if op.section == "forward"):
        forward[op.ipu] += op.busy_cycles
    loads = np.array([i.busy_cycles if report.fits else i.peak_tile_bytes for i in report.ipus])
    if not forward.all() or not loads.all() or loads.max() < _UNEVEN * loads.mean():
        return ()
    widths = forward * loads.mean() / loads
    if not report.fits:
        # Only what overflows gives way, and by more than its share, since not all of it can move.
        widths = forward * np.minimum(1, 0.97 * report.target.bytes_per_tile / loads) ** 2
    cuts = np.round(np.cumsum(widths)[:-1] / widths.sum(), 4)
    return tuple(cuts.tolist()) if np.all(np.diff([0, *cuts, 1]) > 0) else ()


def _ipus(problem: Problem) -> str:
    return "1 IPU" if problem.ipus == 1 else f"{problem.ipus} IPUs"


def _normal_cdf(z: Floats) -> Floats:
    """The logistic curve that is closest to it."""
    return np.exp(-np.logaddexp(0, -1.7 * z))


def _mean_excess(z: Floats) -> Floats:
    """By how much a value that is spread like `_normal_cdf` about `z` exceeds zero, on average."""
    return np.logaddexp(0, 1.7 * z) / 1.7


class _Console:
    """Progress on standard error, at most a line a second."""

    def __init__(self) -> None:
        self._last = -np.inf

    def __call__(self, line: str) -> None:
        if time.monotonic() - self._last >= 1:
            self.finish(line)

    def finish(self, line: str) -> None:
        self._last = time.monotonic()
        print(line, file=sys.stderr, flush=True)
