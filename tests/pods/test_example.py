import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_pipeline_example_learns(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pipeline.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    (final,) = (line for line in lines if line.startswith("final loss"))
    assert float(final.split()[-1]) < 0.1
    assert sum("samples/s" in line for line in lines) == 3
