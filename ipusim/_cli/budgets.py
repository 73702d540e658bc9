"""Limits on a report, or on its growth since another, that fail a build by the exit status."""

import argparse
import math
import re
from collections.abc import Callable, Iterator

from ipusim._cli.flags import flag
from ipusim._report import Report
from ipusim.ir.errors import Error

_BYTES = {"b": 1, "kb": 1e3, "kib": 2**10, "mb": 1e6, "mib": 2**20}
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}
# Each flag's field of the report, and the units that its value may carry.
_LIMITS: dict[str, tuple[str, dict[str, float]]] = {
    "max_tile_bytes": ("peak_tile_bytes", _BYTES),
    "max_cycles": ("cycles", {}),
    "max_seconds": ("seconds", _SECONDS),
    "min_samples_per_second": ("samples_per_second", {}),
}
_GROWTH = {"max_slowdown": "seconds", "max_memory_growth": "peak_tile_bytes"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("budgets, which exit with status 1 when missed")
    group.add_argument("--require-fit", action="store_true", help="no tile may overflow")
    hint = 'the worst verdict that passes: "fits", or "tight" too'
    group.add_argument("--require-verdict", choices=("fits", "tight"), help=hint)
    for name, (field, units) in _LIMITS.items():
        hint = f"a limit on {field}" + (f", which may end in {', '.join(units)}" if units else "")
        group.add_argument(flag(name), type=_quantity(units), metavar="N", help=hint)


def add_growth_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("budgets, which exit with status 1 when missed")
    for name, field in _GROWTH.items():
        hint = f"by how many percent {field} may grow"
        group.add_argument(flag(name), type=_quantity({"%": 1}), metavar="PERCENT", help=hint)


def missed(report: Report, arguments: argparse.Namespace) -> Iterator[str]:
    if arguments.require_fit and not report.fits:
        yield "the program does not fit"
    if arguments.require_fit and not report.fits_streaming_memory:
        yield "the program overflows streaming memory"
    if arguments.require_verdict and report.verdict not in ("fits", arguments.require_verdict):
        yield f'the verdict is "{report.verdict}"'
    for name, (field, _) in _LIMITS.items():
        limit, value = getattr(arguments, name), getattr(report, field)
        if limit is not None and value is None:
            raise Error(f"{flag(name)} cannot be checked: the program has no batch of samples.")
        if limit is not None and (value < limit if name.startswith("min") else value > limit):
            yield f"{field} is {value:,.10g}, against {flag(name)} {limit:,.10g}"


def grown(before: Report, after: Report, arguments: argparse.Namespace) -> Iterator[str]:
    for name, field in _GROWTH.items():
        limit, old, new = getattr(arguments, name), getattr(before, field), getattr(after, field)
        if limit is not None and new > old * (1 + limit / 100):
            yield f"{field} grew from {old:,.10g} to {new:,.10g}, against {flag(name)} {limit:g}%"


def _quantity(units: dict[str, float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        found = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(\D*)", text.strip().lower())
        if found and found[2] in ("", *units):
            value = float(found[1].replace("_", "")) * units.get(found[2], 1)
            if math.isfinite(value):
                return value
        ending = f", which may end in {', '.join(units)}" if units else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more{ending}")

    return parse
