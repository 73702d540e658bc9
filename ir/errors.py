"""The errors and warnings that ipusim raises itself."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base of every error that ipusim raises itself."""


class GraphError(Error):
    """A graph is malformed, or cannot be transformed as asked."""


class OutOfMemoryError(Error):
    """A program does not fit in tile memory and `when_out_of_memory` is "raise"."""


class IpusimWarning(UserWarning):
    """Base of every warning that ipusim gives."""


def suggest(word: object, choices: Iterable[object]) -> str:
    """The closing sentence of an error about an unknown name: the nearest, or all of a few."""
    names = sorted(str(choice) for choice in choices)
    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    hint = f"Did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    if not names:
        return "There are none."
    shown = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    return f"{hint}Choose from: {shown}."
