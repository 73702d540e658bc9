import runpy
from pathlib import Path


def test_half_training_stalls_without_stochastic_rounding_and_learns_with_it():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "stochastic_rounding.py")
    kept = {name: last / first for name, (first, last) in example["main"]().items()}
    assert kept["nearest"] > 0.9
    assert kept["stochastic"] < 0.02
