"""Each golden program gives its recorded values, report and IR.

After a change that is meant to alter them, `make goldens` rewrites the files and shows the
difference.
"""

import difflib
import re

import pytest

from tests.golden import stored, text
from tests.golden.programs import PROGRAMS

# How far another JAX's spelling of a program may move its cycles and its peak.
LOOSE = 0.25


@pytest.mark.parametrize("name", PROGRAMS)
def test_golden(name):
    result, golden = PROGRAMS[name](), stored.read(name)
    actual = text.sections(result)
    actual["values"] = stored.settled(actual["values"], golden["values"])
    if result.traced and stored.VERSIONS.read_text() != stored.installed_versions():
        figures = dict(line.split(": ", 1) for line in golden["report"] if ": " in line)
        for figure in ("cycles", "peak_tile_bytes"):
            assert getattr(result.report, figure) == pytest.approx(int(figures[figure]), rel=LOOSE)
        actual, golden = {"values": actual["values"]}, {"values": golden["values"]}
    lines = (text.join(parts).splitlines() for parts in (golden, actual))
    difference = "\n".join(difflib.unified_diff(*lines, "golden", "now", lineterm="", n=1))
    if difference:
        pytest.fail(f"If this is meant, run `make goldens`.\n{difference}", pytrace=False)


def test_every_golden_has_a_program():
    assert {path.stem for path in stored.FOLDER.iterdir()} == set(PROGRAMS)


def test_no_golden_holds_a_path_or_a_line_number():
    for name in PROGRAMS:
        assert re.findall(r"\S*/\w+\.py\b|\.py:\d+", stored.path(name).read_text()) == [], name


def test_values_may_differ_only_by_rounding():
    golden = ["x float32[2]: 1 -2", "n int32[1]: 100000"]
    assert stored.settled(["x float32[2]: 1.00001 -2"], golden) == golden[:1]
    for line in ("x float32[2]: 1.01 -2", "x float32[2]: nan -2", "n int32[1]: 100001"):
        assert stored.settled([line], golden) == [line]
