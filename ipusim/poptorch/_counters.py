"""When each micro-batch enters and leaves the device, in a modelled call."""

from ipusim._report import Report
from ipusim.ir.ports import Role
from ipusim.poptorch._compilation import Compilation

Counters = dict[str, list[list[float]]]
_COUNTERS = ("input", "input_complete", "output", "output_complete")


def empty() -> Counters:
    return {name: [[]] for name in _COUNTERS}


def of_call(compilation: Compilation, report: Report) -> Counters:
    split, program = compilation.split, compilation.prepared.source
    names = [name for name, port in program.ports.items() if port.role is Role.BATCH]
    if compilation.prepared.options.synthetic_data != "off":  # nothing is transferred
        ends = names, compilation.anchors
        return {name: [[] for _ in ends["output" in name]] for name in _COUNTERS}
    count = split.steps * split.micro_batches
    period, transfer = report.seconds / count, report.host_seconds / count / 2
    inputs = [count * split.replicas] * len(names)
    outputs = [
        split.replicas * (1 if anchor.returns in ("final", "sum") else count // anchor.period)
        for anchor in compilation.anchors.values()
    ]

    def times(sizes: list[int], delay: float) -> list[list[float]]:
        slots = ([n // split.replicas for n in range(-size, 0)] for size in sizes)
        return [[(count + slot) * period + delay for slot in each] for each in slots] or [[]]

    delays = 0, transfer, transfer + period, 2 * transfer + period
    return dict(zip(_COUNTERS, map(times, (inputs, inputs, outputs, outputs), delays), strict=True))


def latency(counters: Counters, start: str, end: str) -> tuple[float, float, float]:
    """The least, the most and the mean. All modelled micro-batches take equally long."""
    first, last = counters[start][0], counters[end][0]
    seconds = last[-1] - first[-1] if first and last else 0.0
    return seconds, seconds, seconds
