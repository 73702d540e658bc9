"""The package works away from its checkout."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        build = [
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "-q",
            "--no-deps",
            "-w",
            tmp_path,
            requirement,
        ]
        subprocess.run(build, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", requirement], check=True)
    printed = subprocess.check_output(
        [tmp_path / "env/bin/ipusim", "demo"], cwd=tmp_path, text=True
    )
    assert "loss" in printed and "fits" in printed.lower()
