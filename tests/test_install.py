"""The package works away from its checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def without_links(tmp_path):
    """The source as git checks it out where there are no links: each is a file of text."""
    copy = tmp_path / "source"
    for folder in ("ipusim", "ir", "lowering"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    for name in ("ir", "lowering"):
        (copy / "ipusim" / name).unlink()
        (copy / "ipusim" / name).write_text(f"../{name}")
    return copy


@pytest.mark.slow
def test_a_wheel_is_whole_without_links(without_links, tmp_path):
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, without_links]
    subprocess.run(pip, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    wanted = {
        "ipusim/" + path.relative_to(ROOT).as_posix().removeprefix("ipusim/")
        for folder in ("ipusim", "ir", "lowering")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".html", ".typed")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


OWN_LINES = """
import ipusim, jax.numpy as jnp
b = ipusim.ir.Builder()
b.output(b.op("sin", b.stream("x", (4,))))
traced = ipusim.jit(lambda x: jnp.sin(x)).inspect(1.0).source
print(*(op.origin.line for op in (*b.graph.ops, *traced.ops()) if op.origin.file == __file__))
"""


@pytest.mark.slow
def test_an_editable_install_without_links_knows_the_users_lines(without_links, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", "-e", without_links], check=True)
    (without_links / "mine.py").write_text(OWN_LINES)
    printed = subprocess.check_output([tmp_path / "env/bin/python", without_links / "mine.py"])
    assert printed.split() == [b"4", b"5"]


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
