"""Every Python block of a page runs, in order and in one namespace."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ipusim

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    if any("import torch" in block[1] for block in blocks(page)):
        pytest.importorskip("torch")
    script = tmp_path / "page.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n" + "".join(b[1] for b in blocks(page))
    )
    finished = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def headings(page):
    """As GitHub names them in links."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_name_headings_that_exist():
    broken = [
        f"{page.name}: {path}#{heading}"
        for page in PAGES
        for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
        if heading not in headings(page.parent / (path or page.name))
    ]
    assert broken == []


def test_every_public_name_and_option_is_documented():
    reference, options = ((ROOT / "docs" / name).read_text() for name in ("api.md", "options.md"))
    assert [name for name in ipusim.__all__ if not re.search(rf"`{name}\b", reference)] == []
    assert [name for name in vars(ipusim.Options()) if f"`{name}`" not in options] == []
