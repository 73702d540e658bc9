"""What might make a program fit, tried by reporting on it again."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ipusim._core.options import Options
from ipusim._report.parts import Fix
from ipusim._report.prediction import Prediction
from ipusim.ir.errors import Error

_WORTH_A_MENTION = 0.99  # of the peak as it is


def find_fixes(
    options: Options, report_with: Callable[[Options], Prediction], report: Prediction
) -> tuple[Fix, ...]:
    """Single changes that lower the peak, and the best of them together if none is enough."""

    def tried(changes: dict[str, Any]) -> Fix | None:
        try:
            other = report_with(changed := dataclasses.replace(options, **changes))
        except Error:
            return None  # the option does not apply to this program
        if not other.fits_streaming_memory:
            return None
        fix = Fix(changes, other.fits, other.peak_tile_bytes, other.seconds)
        fix.options = changed
        return fix

    limit = _WORTH_A_MENTION * report.peak_tile_bytes
    singles = filter(None, map(tried, _candidates(options, report)))
    fixes = sorted((fix for fix in singles if fix.fits or fix.peak_tile_bytes < limit), key=_rank)
    if fixes and not fixes[0].fits:
        best = fixes[0]
        for fix in fixes[1:]:
            both = None if best.fits else tried(fix.changes | best.changes)
            if both and both.peak_tile_bytes < best.peak_tile_bytes:
                best = both
        if best is not fixes[0]:
            fixes.append(best)
    return tuple(sorted(fixes, key=_rank))


def _rank(fix: Fix) -> tuple[bool, float]:
    return not fix.fits, fix.seconds if fix.fits else fix.peak_tile_bytes


def _candidates(options: Options, report: Prediction) -> Iterator[dict[str, Any]]:
    trains = any(op.section != "forward" for op in report.ops)
    # Temporary data shrinks with the micro-batch, so this many parts would make room for it.
    ipu = report.fullest_ipu
    always = ipu.always_live_bytes[ipu.fullest_tile]
    room = report.target.bytes_per_tile - always
    needed = -(-(ipu.peak_tile_bytes - always) // room) if room > 0 else 2
    parts = max(2, 1 << (needed - 1).bit_length())
    if report._is_fullest_tile_io:
        yield {"io_tiles": options.io_tiles * parts}
    if trains:
        for factor in dict.fromkeys((parts, 2)):
            yield {"accumulation": options.accumulation * factor}
    yield {"batch_serialization": options.batch_serialization * parts}
    if trains and options.accumulator_dtype == "float32":
        yield {"accumulator_dtype": "float16"}
    if trains and options.recompute == "none":
        yield {"recompute": "auto"}
    if trains and options.replicas > 1 and not options.shard_optimizer_state:
        yield {"shard_optimizer_state": True}
    if options.replicas > 1 and not options.shard_weights:
        yield {"shard_weights": True}
    for option, name in (
        ("attention_serialization", "softmax"),
        ("loss_serialization", "cross_entropy"),
    ):
        if name in report.library_ops:
            yield {option: getattr(options, option) * max(4, parts)}
    offloaded = "optimizer_state" if trains else "weights"
    if offloaded not in options.offload:
        yield {"offload": (*options.offload, offloaded)}
    if options.available_memory_proportion > 0.15:
        yield {"available_memory_proportion": 0.15}
    yield {"ipus_per_replica": 2 * len(report.ipus)}
    yield {"tensor_parallel": 2 * options.tensor_parallel}
