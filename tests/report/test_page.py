"""The profile, in a real browser."""

import importlib.util
import shutil

import optax
import pytest

import ipusim
from tests.report.programs import MARKUP, SMALL_CHIP, awkwardly_named, mlp_loss, mlp_shapes

CHARTS = ("tile_map", "categories", "liveness", "ops", "modules", "timeline")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.skip("there is no Chromium on PATH")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=executable, args=OFFLINE)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page logs an error or asks for anything else."""
    page, problems = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    page.close()
    assert not problems


def test_the_page_of_a_program_that_does_not_fit(visit, tmp_path):
    trainer = ipusim.Trainer(mlp_loss, optax.sgd(0.1), target=SMALL_CHIP)
    report = trainer.report(*mlp_shapes(batch=4096))
    report.save(tmp_path / "profile.html")
    page = visit(tmp_path / "profile.html")
    page.wait_for_selector("body[data-drawn]")

    assert "does not fit" in page.inner_text("#verdict")
    assert str(report.fixes[0]) in page.inner_text("#fixes")
    assert "programs.py:" in page.inner_text("#live") and "programs.py:" in page.inner_text(
        "#lines"
    )
    for chart in CHARTS:
        assert page.locator(f"#{chart} :is(.point, .slice, image)").count(), chart
    drawn = page.evaluate("document.getElementById('ops').data.flatMap(trace => trace.x)")
    assert sum(drawn) == report.cycles
    tiles = page.evaluate("document.getElementById('tile_map').data[0].z.flat()")
    assert tiles == pytest.approx([n / 1024 for n in report.ipus[0].tile_bytes], abs=0.06)

    page.set_viewport_size({"width": 400, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 400")


def test_a_notebook_shows_the_page_and_names_stay_text(visit, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text('<meta charset="utf-8">' + awkwardly_named()._repr_html_(), "utf-8")
    frame = visit(notebook).frames[1]
    frame.wait_for_selector("body[data-drawn]")
    assert MARKUP in frame.inner_text("h1") and MARKUP in frame.inner_text("#live")
    assert "<b>bold" in frame.text_content("#modules")
    assert not frame.locator("img, b").count()


def test_without_plotly_there_is_advice_and_a_notebook_shows_the_summary(monkeypatch, tmp_path):
    report = awkwardly_named()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert report._repr_html_() is None
    with pytest.raises(ipusim.Error, match="pip install plotly"):
        report.save(tmp_path / "profile.html")
