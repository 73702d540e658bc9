"""A coarse timeline of the whole program: which stage or section each set of tiles works on."""

from ipusim._report.parts import Span
from ipusim.lowering.tiles.walk.ramps import FILL_AND_FLUSH
from ipusim.lowering.tiles.walk.routine import Routine, Step
from ipusim.lowering.tiles.walk.timing import Schedule

# Roughly the most spans of one routine. Shorter ones join their neighbour, later trips become one.
_DETAIL = 1000
_MOST_TRIPS = 32
HOST, FURTHER_TRIPS = "host transfer", "further trips"


def name_of(step: Step) -> str:
    return step.op.title if step.op else step.kind


def spans(routines: list[Routine], schedules: dict[Routine, Schedule]) -> tuple[Span, ...]:
    found: dict[Routine, list[Span]] = {}
    for routine in routines:
        times = schedules[routine]
        skipped = sum(
            schedules[callee].cycles * max(0, runs - _MOST_TRIPS)
            for step in routine.steps
            for callee, runs in step.callees
        )
        tracks = _Tracks(max(0, times.cycles - skipped) // _DETAIL)
        for step, start, end in zip(routine.steps, times.starts, times.ends, strict=True):
            if not step.callees:
                tracks.add(Span(*(step.clock or step.place), _label(step), start, end - start))
            for callee, runs in step.callees:
                tracks.repeat(found[callee], start, schedules[callee].cycles, runs)
                start += schedules[callee].cycles * runs
        found[routine] = tracks.spans()
    main = found[routines[-1]]
    return tuple(span._replace(start=int(span.start), cycles=int(span.cycles)) for span in main)


def _label(step: Step) -> str:
    settings = step.settings
    if step.kind == FILL_AND_FLUSH:
        return "fill and flush"
    if step.plan.host_seconds:
        return HOST
    if step.plan.link_bytes:
        return "link transfer"
    if step.plan.streaming_bytes:
        return "streaming memory"
    section = "backward" if settings.recomputed else settings.section.value
    in_stage = settings.stage is not None and section != "update"
    return f"{section}, stage {settings.stage}" if in_stage else section


class _Tracks:
    def __init__(self, shortest: int) -> None:
        self._shortest = shortest
        self._tracks: dict[tuple[int, str], list[Span]] = {}

    def add(self, span: Span) -> None:
        if not span.cycles:
            return
        track = self._tracks.setdefault((span.ipu, span.tile_set), [])
        if track and span.start - (track[-1].start + track[-1].cycles) <= self._shortest:
            last = track[-1]
            is_short = min(last.cycles, span.cycles) < self._shortest
            if last.label == span.label or (
                is_short and FURTHER_TRIPS not in (last.label, span.label)
            ):
                label = last.label if last.cycles >= span.cycles else span.label
                cycles = span.start + span.cycles - last.start
                track[-1] = Span(span.ipu, span.tile_set, label, last.start, cycles)
                return
        track.append(span)

    def repeat(self, trip: list[Span], start: int, period: int, trips: int) -> None:
        if not trip:
            return
        if len(trip) == 1 and trip[0].cycles == period:
            self.add(trip[0]._replace(start=start, cycles=period * trips))
            return
        shown = min(trips, _MOST_TRIPS, max(1, 4 * _DETAIL // len(trip)))
        for begin in range(start, start + shown * period, period):
            for ipu, tile_set, label, offset, cycles in trip:
                self.add(Span(ipu, tile_set, label, begin + offset, cycles))
        for track in dict.fromkeys(span[:2] for span in trip):
            self.add(Span(*track, FURTHER_TRIPS, start + shown * period, (trips - shown) * period))

    def spans(self) -> list[Span]:
        return [span for _, track in sorted(self._tracks.items()) for span in track]
