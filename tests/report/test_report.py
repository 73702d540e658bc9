"""Reports of JAX programs, and the files that they save."""

import csv
import dataclasses
import json
import os
import pickle
import random
import typing

import jax
import jax.numpy as jnp
import optax
import pytest

import ipusim
from ipusim._report.compare import compare
from ipusim._report.pages import comparison
from ipusim._report.parts import StageCost
from tests.report.programs import SMALL_CHIP, awkwardly_named, mlp_loss, mlp_shapes


@pytest.fixture(scope="module")
def report():
    options = ipusim.Options(accumulation=2)
    trainer = ipusim.Trainer(mlp_loss, optax.adam(1e-3), target=SMALL_CHIP, options=options)
    return trainer.report(*mlp_shapes(batch=16))


@pytest.fixture(scope="module")
def saved(report):
    return report.to_json()


def test_a_training_step_keeps_its_state_on_the_device(report):
    held = {use.category: use.total for use in report.ipus[0].memory}
    weights = 4 * 64 * 64 * 4
    assert held["weights"] == weights
    assert held["optimizer_state"] == pytest.approx(2 * weights, abs=64)
    assert report.host_bytes == pytest.approx(16 * 64 * 4, abs=16)
    assert report.samples_per_second == 16 / report.seconds


def test_flops_are_those_of_the_forward_and_backward_matmuls(report):
    # The first layer needs no gradient for its input.
    matmuls = sum(op.flops for op in report.ops if op.kind == "matmul")
    assert matmuls == (3 * 4 - 1) * 2 * 16 * 64 * 64


def test_cycles_are_traced_to_the_users_modules_and_lines(report):
    modules = report.cycles_by("module")
    assert {"layer_0", "layer_1", "layer_2", "layer_3", "optimizer"} <= modules.keys()
    assert modules["layer_1"] == pytest.approx(modules["layer_2"], rel=0.2)
    assert any("programs.py:" in line for line in list(report.cycles_by("line"))[:2])
    for group in ("op", "module", "line", "section"):
        assert sum(report.cycles_by(group).values()) == report.cycles
    with pytest.raises(ipusim.Error, match="Did you mean 'module'"):
        report.cycles_by("modules")


def test_donated_arguments_cost_no_transfer():
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    streamed, donated = (ipusim.jit(jnp.tanh, donate_argnums=d).report(x) for d in ((), 0))
    assert (streamed.host_bytes, donated.host_bytes) == (8 * 2**20, 0)
    assert donated.seconds < streamed.seconds


def test_the_summary_is_short_and_names_what_is_roughly_costed():
    def function(x):
        return jnp.fft.fft(x).real

    report = ipusim.jit(function).report(jax.ShapeDtypeStruct((64, 64), jnp.float32))
    assert "fft" in report.rough_ops and 0 < report.rough_share <= 1
    assert "fft" in str(report) and "modelled" in str(report)
    assert len(str(report).splitlines()) <= 12


def test_fixes_predict_what_their_options_really_report():
    def report_with(**options):
        options = ipusim.Options(**options)
        trainer = ipusim.Trainer(mlp_loss, optax.sgd(0.1), target=SMALL_CHIP, options=options)
        return trainer.report(*mlp_shapes(batch=4096))

    report = report_with()
    assert not report.fits and report.fixes[0].fits
    assert all(fix.peak_tile_bytes < report.peak_tile_bytes for fix in report.fixes)
    best = report.fixes[0]
    fixed = report_with(**best.changes)
    assert (fixed.peak_tile_bytes, fixed.seconds) == (best.peak_tile_bytes, best.seconds)
    assert fixed.fixes == ()
    assert all(word in compare(report, fixed) for word in (*best.changes, "no", "yes"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_comes_back_equal(report, tmp_path, encoding):
    path = tmp_path / "my résumé.JSON"
    report.save(path)
    data = json.loads(path.read_text())
    assert (data["version"], data["fits"], data["cycles"]) == (1, True, report.cycles)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert ipusim.Report.load(path) == report


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "not whole JSON"),
        (lambda text: "[]", "not a saved report"),
        (lambda text: "[" * 100_000, "not a saved report"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace('"fits": true', '"fits": false'), "fits disagrees"),
        (lambda text: text.replace('"replicas": 1', '"replicas": -1'), ">= 0.*replicas"),
        (lambda text: text.replace('"flops"', '"flips"', 1), "missing .*flops"),
        (lambda text: text.replace('"runs": ', '"runs": true, "_": ', 1), r"bool.*ops\[0\].runs"),
        (lambda text: text.replace('"flops": ', '"flops": 1' + "0" * 400, 1), "int.*flops"),
        (lambda text: text.replace('"flops": ', '"flops": "\\ud800", "_": ', 1), "surrogates"),
        (lambda text: text.replace('"workers": 6', '"workers": 0'), "workers must be"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(saved, tmp_path, damage, message):
    path = tmp_path / "report.json"
    path.write_text(damage(saved))
    with pytest.raises(ipusim.Error, match=message):
        ipusim.Report.load(path)


def test_a_file_with_more_fields_opens(report, tmp_path):
    report = dataclasses.replace(report, stages=(StageCost(0, 0, 5),))
    data = json.loads(report.to_json())
    ipu = data["ipus"][0]
    rows = [data[table][0] for table in ("stages", "ops", "steps", "timeline")]
    for record in (data, data["target"], ipu, ipu["memory"][0], ipu["live_tensors"][0], *rows):
        record["added"] = {"later": [-1, None]}
    (tmp_path / "report.json").write_text(json.dumps(data))
    assert ipusim.Report.load(tmp_path / "report.json") == report


class LaterStage(typing.NamedTuple):
    stage: int
    ipu: int
    cycles: int
    layers: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaterTarget(ipusim.Target):
    watts: float = 150.0


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LaterReport(ipusim.Report):
    target: LaterTarget
    stages: tuple[LaterStage, ...]
    headroom: float | None = 0.1
    patterns: dict[str, int] = dataclasses.field(default_factory=dict)


def test_an_older_file_gets_the_defaults_of_added_fields(report, tmp_path):
    path = tmp_path / "report.json"
    dataclasses.replace(report, stages=(StageCost(0, 0, 5),)).save(path)
    later = LaterReport.load(path)
    assert (later.headroom, later.patterns, later.target.watts) == (0.1, {}, 150)
    assert later.stages == (LaterStage(0, 0, 5, ()),) and later.ops == report.ops

    later = dataclasses.replace(later, headroom=None, stages=(LaterStage(0, 0, 5, ("a",)),))
    later.save(path)
    assert LaterReport.load(path) == later
    assert ipusim.Report.load(path).stages == (StageCost(0, 0, 5),)


def test_huge_counts_and_undecodable_names_come_back(report, tmp_path):
    odd = dataclasses.replace(report, flops=10**30, name="caf\udce9")
    odd.save(tmp_path / "report.json")
    assert ipusim.Report.load(tmp_path / "report.json") == odd


def mutate(data, rng):
    holder, key = data, rng.choice(list(data))
    while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85:
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(
            [None, True, -1, 0, 7, 10**30, 10**400, 0.5, float("nan"), "", "<b>\ud800", [], {}]
        )


def test_fuzzed_json_is_refused_or_fully_usable(report, saved, tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(120 * int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))):
        data = json.loads(saved)
        mutate(data, rng)
        (tmp_path / "report.json").write_text(json.dumps(data))
        try:
            loaded = ipusim.Report.load(tmp_path / "report.json")
        except ipusim.Error:
            outcomes.add("refused")
            continue
        outcomes.add("loaded")
        assert (str(loaded) + loaded.overflow_message() + compare(report, loaded)).encode()
        assert comparison.render(report, loaded)
        for name in ("out.html", "out.csv", "out.trace.json"):
            loaded.save(tmp_path / name)
    assert outcomes == {"refused", "loaded"}


def test_the_csv_adds_up_and_holds_no_formula(tmp_path):
    report = awkwardly_named()
    report.save(tmp_path / "ops.csv")
    with open(tmp_path / "ops.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert sum(int(row["cycles"]) for row in rows) == report.cycles
    assert any("=SUM(" in row["module"] for row in rows)
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())


def test_the_trace_nests_and_lasts_as_long_as_the_step(report, tmp_path):
    events = trace_events(report, tmp_path)
    slices = [event for event in events if event["ph"] == "X"]
    assert max(s["ts"] + s["dur"] for s in slices) == pytest.approx(report.seconds * 1e6, rel=1e-3)
    assert_nested(slices)


def test_the_trace_leaves_out_a_branch_that_is_not_timed(tmp_path):
    def f(p, x):
        return jax.lax.cond(p, lambda x: jnp.tanh(x) @ x @ x, lambda x: x @ x, x)

    report = ipusim.jit(f).report(True, jax.ShapeDtypeStruct((256, 256), "float32"))
    events = trace_events(report, tmp_path)
    slices = [event for event in events if event["ph"] == "X"]
    assert_nested(slices)
    assert [s["name"] for s in slices].count("matmul") == 2
    peak = report.steps[report.ipus[0].peak_step].live_bytes
    assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") == peak


def test_steps_that_cross_get_threads_of_their_own(report, tmp_path):
    times = [(0, 9000), (0, 5000), (4000, 4000), (8000, 5000), (1000, 9000)]
    steps = tuple(report.steps[0]._replace(start=start, cycles=n) for start, n in times)
    events = trace_events(dataclasses.replace(report, steps=steps, timeline=()), tmp_path)
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == len(times)
    assert_nested(slices)


def trace_events(report, folder):
    report.save(folder / "step.trace.json")
    return json.loads((folder / "step.trace.json").read_text())["traceEvents"]


def assert_nested(slices):
    open_ends = {}
    for event in slices:
        ends = open_ends.setdefault(event["tid"], [])
        end = round(event["ts"] + event["dur"], 3)
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert not ends or end <= ends[-1]
        ends.append(end)


def test_a_report_can_be_sent_to_another_process(report):
    assert pickle.loads(pickle.dumps(report)) == report


def test_saving_refuses_what_it_cannot_do(report, tmp_path):
    with pytest.raises(ipusim.Error, match=r"\.json, \.html"):
        report.save(tmp_path / "report.txt")
    with pytest.raises(ipusim.Error, match="Cannot write"):
        report.save(tmp_path / "missing" / "report.json")
    with pytest.raises(ipusim.Error, match="Cannot read"):
        ipusim.Report.load(tmp_path / "missing.json")
    assert not list(tmp_path.iterdir())


def test_a_program_that_does_nothing_has_a_report(tmp_path):
    report = ipusim.jit(lambda: None, target=dataclasses.replace(SMALL_CHIP, tiles=1)).report()
    assert (report.fits, report.cycles, report.seconds) == (True, 0, 0)
    for name in ("r.html", "r.csv", "r.trace.json", "r.json"):
        report.save(tmp_path / name)
    assert str(ipusim.Report.load(tmp_path / "r.json")) == str(report)
