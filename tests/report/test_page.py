"""The pages, in a real browser."""

import shutil
from pathlib import Path

import optax
import pytest

import ipusim
from ipusim._cli import main
from ipusim._report.units import format_bytes
from tests.report.programs import MARKUP, SMALL_CHIP, awkwardly_named, mlp_loss, mlp_shapes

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
        if "notebook" not in path.name:
            page.wait_for_selector("body[data-drawn]")
        return page

    yield open_file
    page.close()
    assert not problems


def report_of(batch, **options):
    trainer = ipusim.Trainer(mlp_loss, optax.sgd(0.1), target=SMALL_CHIP, options=options)
    return trainer.report(*mlp_shapes(batch))


def column(page, table, title):
    titles = page.locator(f"{table} th").all_inner_texts()
    cells = page.locator(f"{table} tbody td:nth-child({titles.index(title) + 1})")
    return [text.split("\n")[0] for text in cells.all_inner_texts()]


def assert_fits_two_widths(page):
    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(
            """(width) => document.documentElement.scrollWidth <= width
              && [...document.querySelectorAll(".chart")].every(
                (host) => host.querySelector("svg").clientWidth === host.clientWidth)""",
            arg=width,
        )
        assert not page.evaluate(OVERLAPPING_LABELS)


OVERLAPPING_LABELS = """() => [...document.querySelectorAll("svg")].flatMap((chart) => {
  const labels = [...chart.querySelectorAll(":scope > text")].filter((x) => x.textContent);
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom
    && b.top + 2 < a.bottom;
  return labels.filter((_, n) => boxes.slice(n + 1).some((box) => meet(box, boxes[n])))
    .map((label) => label.textContent);
})"""


def test_the_page_says_why_a_program_does_not_fit(visit, tmp_path):
    report = report_of(4096)
    report.save(tmp_path / "profile.html")
    page = visit(tmp_path / "profile.html")
    verdict = page.inner_text("#verdict")
    assert "does not fit" in verdict and "kept for the backward pass" in verdict
    assert str(report.fixes[0]) in page.inner_text("#fixes")
    assert column(page, "#live", "Tensor") == [tensor.name for tensor in report.live_at()[:10]]
    for purpose, nbytes in report.memory_by("purpose").items():
        assert f"{purpose}\n{format_bytes(nbytes)}" in page.inner_text("#purposes")
    tiles = page.evaluate("document.getElementById('tiles').chart.series[0].y")
    assert tiles == [n / 1024 for n in report.ipus[0].tile_bytes]
    assert "over the limit: 16" in page.inner_text("#tiles_heading")
    assert_fits_two_widths(page)


def test_a_step_is_chosen_on_the_curve_or_by_number(visit, tmp_path):
    report = report_of(256, ipus_per_replica=2, pipeline=True, accumulation=4, replicas=2)
    report.save(tmp_path / "profile.html")
    page = visit(tmp_path / "profile.html")

    def assert_shows_what_is_live():
        step = int(page.input_value("#step"))
        assert format_bytes(report.steps[step].live_bytes) in page.inner_text("#moment")
        assert column(page, "#live", "Tensor") == [x.name for x in report.live_at(step)[:10]]
        return step

    page.click("#liveness svg", position={"x": 900, "y": 60})
    assert assert_shows_what_is_live() != report.fullest_ipu.peak_step
    other = report.ipus[1 - report.fullest_ipu.index]
    page.fill("#step", str(other.peak_step))
    page.press("#step", "Enter")
    assert assert_shows_what_is_live() == other.peak_step
    assert page.input_value("#ipu") == str(other.index)
    assert "Collectives along replicas" in page.inner_text("#ipus")
    assert_fits_two_widths(page)


def test_ops_sort_and_filter_and_modules_open(visit, tmp_path):
    report = report_of(256)
    report.save(tmp_path / "profile.html")
    page = visit(tmp_path / "profile.html")
    page.fill("#op_table input", "matmul LAYER_2")
    chosen = [op for op in report.ops if (op.kind, op.module) == ("matmul", "layer_2")]
    for is_falling in (True, False):
        page.click("#op_table th >> text=Cycles")
        cycles = sorted((op.busy_cycles for op in chosen), reverse=is_falling)
        assert column(page, "#op_table", "Cycles") == [f"{n:,}" for n in cycles]

    assert "matmul" not in page.inner_text("#modules")
    page.click("#modules summary >> text=layer_2")
    page.wait_for_selector(f"#modules >> text={sum(op.cycles for op in chosen):,} (")


def test_two_reports_side_by_side(visit, tmp_path):
    before, after = report_of(4096), report_of(4096, accumulation=16)
    names = [str(tmp_path / name) for name in ("before.json", "after.json")]
    before.save(names[0])
    after.save(names[1])
    assert main(["diff", *names, "--html", names[1]]) == 2
    assert main(["diff", *names, "--html", str(tmp_path / "both.html")]) == 0
    page = visit(tmp_path / "both.html")
    assert page.locator(".verdict.overflows").count() == page.locator(".verdict.fits").count() == 1
    assert "accumulation\tdefault\t16" in page.inner_text("#options")
    assert f"{before.cycles:,}\t{after.cycles:,}" in page.inner_text("#figures")
    assert_fits_two_widths(page)


def test_the_page_of_a_search_has_options_to_copy(visit, tmp_path):
    problem = mlp_loss, optax.sgd(0.1), *mlp_shapes(4096)
    plans = ipusim.plan(*problem, target=SMALL_CHIP, trials=5, progress=False)
    plans.save(tmp_path / "plans.html")
    page = visit(tmp_path / "plans.html")
    assert page.locator("#candidates circle").count() == page.locator("button.copy").count() > 3
    page.click("#plans button.copy")
    assert eval(page.evaluate("getSelection().toString()")) == plans[0].options
    assert "fits" in page.inner_text("#verdict")
    assert_fits_two_widths(page)


@pytest.mark.parametrize("is_released", [True, False])
def test_a_report_with_little_to_show(visit, tmp_path, is_released):
    stored = Path(__file__).parents[1] / "stored" / "report_v1.json"
    report = ipusim.Report.load(stored) if is_released else ipusim.jit(lambda: ()).report()
    report.save(tmp_path / "profile.html")
    page = visit(tmp_path / "profile.html")
    assert format_bytes(report.peak_tile_bytes) in page.inner_text("#moment")


def test_a_notebook_shows_the_page_and_names_stay_text(visit, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text('<meta charset="utf-8">' + awkwardly_named()._repr_html_(), "utf-8")
    frame = visit(notebook).frames[1]
    frame.wait_for_selector("body[data-drawn]")
    assert MARKUP in frame.inner_text("h1") and MARKUP in frame.inner_text("#live")
    assert all("<b>bold" in frame.text_content(part) for part in ("#modules", "#op_table"))
    assert not frame.locator("img, b").count()
