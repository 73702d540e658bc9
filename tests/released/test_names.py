"""Every public name of the release still exists and takes the same calls. Additions are fine."""

from pathlib import Path

import pytest

from tests.released import names

LISTED = names.sections((Path(__file__).parent / "v0_1_0" / "names.txt").read_text())


@pytest.mark.parametrize("heading", LISTED)
def test_what_was_public_still_is(heading):
    assert names.broken(heading, LISTED[heading]) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("(a, b=)", "(a, b=, c=, *, d=)", True),
        ("(a, *, b)", "(a=, b=)", True),
        ("(a, /)", "(renamed)", True),
        ("(*, a=)", "(**others)", True),
        ("(a, b=)", "(a)", False),
        ("(a, b=)", "(a, b)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b=)", "(a, c=, b=)", False),
        ("(a, b=)", "(a, *, b=)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *rest)", "(a)", False),
    ],
)
def test_which_changes_of_parameters_keep_old_calls(old, new, is_kept):
    assert names.accepts_the_same_calls(names.parsed(old), names.parsed(new)) is is_kept


def test_a_loss_is_reported():
    lines = ["absent", "Anchor", "  period", "  absent", "gradient_of(name, extra)"]
    assert names.broken("ipusim", lines) == [
        "absent is gone",
        "Anchor.absent is gone",
        "gradient_of(name, extra) is now (name)",
    ]
    assert names.broken("$ ipusim run", ["--output --absent"]) == ["--absent is gone"]
    assert names.broken("$ ipusim absent", ["--help"]) == ["--help is gone"]
