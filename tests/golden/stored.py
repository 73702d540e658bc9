"""The golden files, and when a result agrees with one."""

from importlib.metadata import version
from pathlib import Path

import numpy as np

from tests.golden import text

FOLDER = Path(__file__).parent / "expected"
VERSIONS = Path(__file__).parent / "versions.txt"
# As a share of an array's largest number.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3}


def installed_versions():
    """Of the libraries whose code is traced into the IR."""
    return "".join(f"{name} {version(name)}\n" for name in ("jax", "optax"))


def path(name):
    return FOLDER / f"{name}.txt"


def read(name):
    return text.split(path(name).read_text())


def settled(values, golden):
    """The lines of `values`, with the golden's own in place of those that only round otherwise."""
    by_label = {line.rpartition(": ")[0]: line for line in golden}
    has_halves = any(" float16[" in label for label in by_label)
    lines = []
    for line in values:
        label = line.rpartition(": ")[0]
        # A float32 loss of float16 weights is no more exact than they are.
        tolerance = _TOLERANCES["float16" if has_halves else "float32"] * (" float" in label)
        agrees = label in by_label and _are_close(line, by_label[label], tolerance)
        lines.append(by_label[label] if agrees else line)
    return lines


def _are_close(line, golden, tolerance):
    new, old = (np.array(each.rpartition(": ")[2].split(), float) for each in (line, golden))
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return new.shape == old.shape and np.allclose(new, old, 0, tolerance * scale, equal_nan=True)
