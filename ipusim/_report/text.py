"""A report in words."""

import math
import os
import re

from ipusim._report.parts import Fix, LiveTensor, OpCost
from ipusim._report.prediction import TIGHT, Prediction
from ipusim._report.purposes import advice
from ipusim._report.units import (
    format_bytes,
    format_number,
    format_seconds,
    format_share,
    format_table,
    printable,
)

_SHOWN_TENSORS = 6
_SHOWN_OPS = 4
_SHOWN_IPUS = 6
_SHOWN_PURPOSES = 4
_SHOWN_ROWS = 2


def summary(report: Prediction) -> str:
    rows = [("Verdict", f"{report.verdict}: {margin(report)} on a tile; {time_range(report)}")]
    rows += [("Unknown", part) for part in report.unmodelled]
    rows += [("Memory", line) for line in _memory(report)]
    rows += [("Time", line) for line in _time(report)]
    rows += [("Traffic", line) for line in traffic(report)]
    rows += [("IPUs", line) for line in _ipus(report)]
    rows += [("Busy", utilisation(report))] if report._ipus_in_all > 1 else []
    rows += [("Mesh", line) for line in (*mesh(report), *collectives(report))]
    rows += [("Library", names)] if (names := library_ops(report)) else []
    rows += [("Rough", roughness(report)), *(("Note", note) for note in report.notes)]
    lines = [f"{title(report)}: {verdict(report)}"]
    for index, (heading, line) in enumerate(rows):
        repeated = index and rows[index - 1][0] == heading and heading != "Note"
        lines.append(f"  {'' if repeated else heading:<9}{line}")
    if not report.fits:
        lines += ["", *_peak(report)]
    return "\n".join(map(printable, lines))


def title(report: Prediction) -> str:
    machine, ipus = report.target.name, len(report.ipus)
    if report.replicas > 1 or ipus > 1:
        copies = _counted(report.replicas, "device" if report.mesh else "replica")
        machine += f" ({copies} of {_counted(ipus, 'IPU')})"
    return f"{report.name} on {machine}"


def verdict(report: Prediction) -> str:
    margin, time = format_bytes(abs(report.margin_bytes)), format_seconds(report.seconds)
    if not report.fits:
        doubt = ", which is tight: hardware may have room" if report.verdict == "tight" else ""
        return f"does not fit, by {margin}{doubt}"
    if not report.fits_streaming_memory:
        return "overflows streaming memory"
    if report.verdict == "unknown":
        return f"has an unknown verdict: what could be modelled fits, and takes {time}"
    if report.verdict == "tight":
        return f"is tight: it fits by only {margin}, and takes a modelled {time}"
    return f"fits, and takes a modelled {time}"


def time_range(report: Prediction) -> str:
    least, most = report.seconds_range
    if math.isinf(most):
        return f"at least {format_seconds(least)} on hardware"
    return f"{format_seconds(least)} to {format_seconds(most)} on hardware"


def margin(report: Prediction) -> str:
    side = "to spare" if report.fits else "too much"
    return f"{format_bytes(abs(report.margin_bytes))} {side}"


def bottleneck(report: Prediction) -> str:
    """What to look at first, in a sentence."""
    if not report.fits and report._is_fullest_tile_io:
        return "The fullest tile is an IO tile. Try more io_tiles, or a smaller micro-batch."
    if not report.fits:
        purpose, nbytes = next(iter(report.memory_by("purpose").items()))
        share = format_share(nbytes, report.peak_tile_bytes)
        is_in_loss = report.fullest_ipu.peak_op.startswith("cross_entropy")
        loss = " The peak is in the loss, which loss_serialization splits." if is_in_loss else ""
        return f"The largest part of the fullest tile, {share}, is {advice(purpose)}{loss}"
    if 2 * report.host_seconds > report.seconds:
        return (
            f"Host transfers take {format_share(report.host_seconds, report.seconds)} of the time."
        )
    if report.cycles and report.utilisation < 0.6 and len(report.ipus) > 1:
        return f"The IPUs wait for each other for {1 - report.utilisation:.0%} of the cycles."
    if not report.cycles:
        return "The device has nothing to compute."
    kind, cycles = next(iter(report.cycles_by("op").items()))
    costliest = next((op.source for op in report.ops if op.kind == kind), "")
    where = f", led by {short_source(costliest)}" if costliest else ""
    share = format_share(cycles, report.cycles)
    return f"The costliest op is {kind}, with {share} of the cycles{where}."


def overflow(report: Prediction) -> str:
    lines = [f"{title(report)} {verdict(report)}.", *_peak(report)]
    return "\n".join(map(printable, lines))


def peak_step(report: Prediction) -> str:
    op, at, source = report.fullest_ipu.peak_op.partition(" at ")
    return f"step {report.fullest_ipu.peak_step}, {op}{at}{short_source(source)}"


def phases(report: Prediction) -> str:
    names = ("compute", "exchange", "sync")
    return _shares({name: getattr(report, f"{name}_cycles") for name in names}, report.cycles)


def pipeline(report: Prediction) -> str:
    slowest = next((s for s in report.stages if s.stage == report.slowest_stage), None)
    stage = f", slowest stage {slowest.stage} on IPU {slowest.ipu}" if slowest else ""
    return f"bubble {format_share(report.bubble, 1)} (the wait of the busiest IPU){stage}"


def utilisation(report: Prediction) -> str:
    used, shares = report._ipus_used, report.ipu_utilisation
    line = f"{format_share(report.utilisation, 1)} of the cycles on {_counted(used, 'IPU')}"
    if len(report.ipus) > 1:
        line += f", from {format_share(min(shares), 1)} to {format_share(max(shares), 1)}"
    if report._ipus_in_all > used:
        line += f"; {format_share(report.pod_utilisation, 1)} over all {report._ipus_in_all}"
    return line


def collectives(report: Prediction) -> list[str]:
    clock = report.target.clock_hz
    return [
        f"collectives along {row.axis}: {format_seconds(row.cycles / clock)} "
        f"({format_share(row.cycles, report.cycles)} of the cycles), {format_bytes(row.link_bytes)}"
        for row in report.collectives
    ]


def op_line(report: Prediction, op: OpCost) -> str:
    rate = f"{format_share(op.peak_share, 1)} of peak, " if op.flops else ""
    place = f" at {short_source(op.source)}" if op.source else ""
    limit = f": {rate}{_counted(op.tiles, 'tile')}, limited by {op.limit}" if op.limit else ""
    return f"{format_share(op.cycles, report.cycles)} {op.kind} {op.shapes}".strip() + place + limit


def fixes(report: Prediction) -> str:
    if not report.fixes:
        return no_fixes(report)
    header = ("Fixes", "", "fullest tile", "modelled time")
    return "\n".join(format_table([header, *fix_rows(report)], "<<>>"))


def fix_rows(report: Prediction) -> list[tuple[str, ...]]:
    safe = (1 - TIGHT) * report.target.bytes_per_tile

    def row(fix: Fix) -> tuple[str, ...]:
        memory = fix.peak_tile_bytes / report.peak_tile_bytes - 1
        time = fix.seconds / report.seconds - 1 if report.seconds else 0.0
        return (
            str(fix),
            "does not fit" if not fix.fits else "fits" if fix.peak_tile_bytes <= safe else "tight",
            f"{format_bytes(fix.peak_tile_bytes)} ({memory:+.0%})",
            f"{format_seconds(fix.seconds)} ({time:+.0%})",
        )

    return [row(fix) for fix in report.fixes]


def no_fixes(report: Prediction) -> str:
    if report._find_fixes is None:
        return "Fixes are predicted from the program itself, which a saved report does not hold."
    return "None of the options that were tried lowers the peak. Try a smaller batch or type."


def short_source(source: str) -> str:
    """A source line, with its file named from the current folder or by its last two parts."""
    found = re.match(r"(.+?)(:\d+( \(.*)?)$", source, re.DOTALL)
    if not found or not os.path.isabs(found[1]):
        return source
    path = found[1].removeprefix(os.path.join(os.getcwd(), ""))
    return (os.sep.join(path.split(os.sep)[-2:]) if path == found[1] else path) + found[2]


def _peak(report: Prediction) -> list[str]:
    ipu, room = report.fullest_ipu, report.target.bytes_per_tile
    over = sum(amount > room for each in report.ipus for amount in each.tile_bytes)
    lines = [
        f"Tile {ipu.fullest_tile} of IPU {ipu.index} needs {ipu.peak_tile_bytes:,} of its "
        f"{room:,} bytes at {peak_step(report)}.",
        f"{_counted(over, 'tile')} {'overflows' if over == 1 else 'overflow'}. That one holds, "
        f"by purpose: {_by_purpose(report)}. Its largest live tensors:",
    ]
    rows = [
        (format_bytes(t.tile_bytes), t.purpose, f"{t.name} {t.type}".strip(), where(t))
        for t in ipu.live_tensors[:_SHOWN_TENSORS]
    ]
    return [*lines, *format_table(rows, "><<<", "  "), bottleneck(report)]


def where(tensor: LiveTensor) -> str:
    """Its source, unless its name has said as much."""
    line = re.search(r"[^/\\]+:\d+", tensor.source)
    is_said = (line[0] if line else tensor.source) in tensor.name
    return "" if is_said else short_source(tensor.source)


def _by_purpose(report: Prediction) -> str:
    largest = list(report.memory_by("purpose").items())[:_SHOWN_PURPOSES]
    return ", ".join(f"{purpose} {format_bytes(nbytes)}" for purpose, nbytes in largest)


def _memory(report: Prediction) -> list[str]:
    ipu, room = report.fullest_ipu, report.target.bytes_per_tile
    peak, always = ipu.peak_tile_bytes, ipu.always_live_bytes[ipu.fullest_tile]
    whole = report.target.memory_bytes * len(report.ipus)
    return [
        f"fullest tile {format_bytes(peak)} of {format_bytes(room)} ({format_share(peak, room)}): "
        f"{format_bytes(always)} always live, {format_bytes(peak - always)} temporary",
        *([_by_purpose(report)] if report.fits and peak else []),
        f"all tiles {format_bytes(report.total_bytes)} of {format_bytes(whole)}",
    ]


def _time(report: Prediction) -> list[str]:
    cycles = report.cycles
    kinds = dict(list(report.cycles_by("op").items())[:_SHOWN_OPS])
    device = format_seconds(cycles / report.target.clock_hz)
    lines = [f"{cycles:,} cycles ({device}): {phases(report)}"]
    if kinds:
        lines.append(_shares(kinds, cycles))
    lines += [op_line(report, op) for op in report.ops[:_SHOWN_ROWS] if op.cycles]
    rates = [f"{format_number(report.flops_per_second / 1e12)} TFLOP/s"] if report.flops else []
    if report.replicas > 1:
        rates = [f"{rate} a replica" for rate in rates]
    if report.samples_per_second:
        rates.append(f"{format_number(report.samples_per_second)} samples/s")
    return lines + ([", ".join(rates)] if rates else [])


def traffic(report: Prediction) -> list[str]:
    host = f"host {format_bytes(report.host_bytes)}, adding {format_seconds(report.host_seconds)}"
    if report.hidden_host_seconds > 0.001 * report.seconds:
        host += f" ({format_seconds(report.hidden_host_seconds)} more is overlapped)"
    lines = [host]
    if report.link_bytes:
        lines.append(f"IPU links {format_bytes(report.link_bytes)}")
    if report.streaming_bytes or report.remote_bytes:
        moved, kept = format_bytes(report.streaming_bytes), format_bytes(report.remote_bytes)
        lines.append(f"streaming memory {moved}, which holds {kept}")
    return lines


def _ipus(report: Prediction) -> list[str]:
    if len(report.ipus) == 1:
        return []
    lines = []
    shown = report.ipus
    if len(shown) > _SHOWN_IPUS:
        busiest = max(shown, key=lambda ipu: ipu.busy_cycles)
        notable = {0, busiest.index, report.fullest_ipu.index, len(shown) - 1}
        shown = tuple(report.ipus[index] for index in sorted(notable))
    for ipu in shown:
        stash = f", stashes {format_bytes(ipu.stash_bytes)}" if ipu.stash_bytes else ""
        lines.append(
            f"IPU {ipu.index}: fullest tile {format_bytes(ipu.peak_tile_bytes)}, "
            f"busy {format_share(ipu.busy_cycles, report.cycles)}{stash}"
        )
    if len(shown) < len(report.ipus):
        lines.append(f"and {len(report.ipus) - len(shown)} more, none fuller or busier")
    return [*lines, pipeline(report)]


def mesh(report: Prediction) -> list[str]:
    return [
        f"{axis.name}: {axis.size} devices, {_counted(axis.stride, 'IPU')} apart, over {axis.links}"
        for axis in report.mesh
    ]


def library_ops(report: Prediction) -> str:
    return ", ".join(dict.fromkeys(name.removesuffix("_grad") for name in report.library_ops))


def roughness(report: Prediction) -> str:
    names = report.rough_ops
    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    share = format_share(report.rough_cycles, report.cycles)
    return f"{share} of the cycles are only roughly costed" + (f": {listed}" if names else "")


def _shares(parts: dict[str, int], whole: int) -> str:
    return ", ".join(f"{name} {format_share(part, whole)}" for name, part in parts.items())


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
