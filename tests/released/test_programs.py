"""The release's examples, and the Python blocks of its README and docs, still run.

The copies in v0_1_0/ stand for users' programs. If one fails, mend ipusim and never the copy.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).parent / "v0_1_0"
# One for each front end, and the IR. The rest are slow only in sum, and `make test-slow` runs them.
QUICK = {
    "readme_page",
    "ir_page",
    "onnx_page",
    "optimizers_page",
    "options_page",
    "pods_page",
    "heat_on_tiles",
    "popart_classifier",
    "popxl_classifier",
}
SCRIPTS = [
    pytest.param(path, id=path.stem, marks=() if path.stem in QUICK else pytest.mark.slow)
    for path in sorted(RELEASE.glob("*/*.py"))
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_still_runs(script, tmp_path):
    finished = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
