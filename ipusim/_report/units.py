"""Quantities as people read them."""

import math
from collections.abc import Sequence


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= size:
            return f"{format_number(seconds / size)} {unit}"
    return f"{format_number(seconds * 1e6)} us"


def format_number(value: float) -> str:
    """At least three significant figures, and never an exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def format_share(part: float, whole: float) -> str:
    share = part / whole if whole else 0.0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def format_table(rows: Sequence[Sequence[str]], align: str, indent: str = "") -> list[str]:
    """Lines with aligned columns. `align` has a "<" or a ">" for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map("{:{}{}}".format, row, align, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """A name from a user's file, without anything that a terminal would act on."""
    return text if text.isprintable() else repr(text)[1:-1]
