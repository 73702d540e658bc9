import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "decoder.py"


@pytest.fixture
def example(nnx):
    return runpy.run_path(str(EXAMPLE))


def test_it_trains_small(example):
    assert example["train"]() < 0.1


@pytest.mark.slow
def test_it_plans_large(example):
    report = example["plan"]().report
    assert report.fits
    assert report.seconds < 10
