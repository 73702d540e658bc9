"""Tripling any constant of the machine model, fitted or guessed, changes a golden report."""

import pytest

from benchmarks.calibration.fit import FITTED, forget_plans
from ipusim.lowering.tiles import constants
from tests.golden import stored, text
from tests.golden.programs import costs

GUESSED = [name for name in vars(constants) if name.isupper() and name not in FITTED]


@pytest.fixture(autouse=True)
def fresh_plans():
    forget_plans()
    yield
    forget_plans()


def changed_goldens():
    return [
        program.__name__
        for program in costs.PROGRAMS
        if text.sections(program())["report"] != stored.read(program.__name__)["report"]
    ]


def test_the_constants_as_they_are_change_no_golden():
    assert changed_goldens() == []


@pytest.mark.parametrize("name", [*FITTED, *GUESSED])
def test_tripling_a_constant_changes_a_golden(name, monkeypatch):
    monkeypatch.setattr(constants, name, 3 * getattr(constants, name))
    assert changed_goldens()
