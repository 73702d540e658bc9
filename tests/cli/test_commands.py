"""The command line, as a user meets it."""

import io
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ipusim
from ipusim._cli import arrays, flags, main
from ipusim._cli.parser import parse

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
X = np.arange(8, dtype=np.float32).reshape(2, 4)
BIAS = np.array([1, -20, 3], np.float32)
EXPECTED = np.maximum(X @ WEIGHTS + BIAS, 0)
NAME = "in/x:0"

TRAINING = """
import jax, jax.numpy as jnp, optax

def training():
    params, batch = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((32, 32), (64, 32)))
    return lambda w, x: jnp.mean(jnp.tanh(x @ w)), optax.sgd(0.1), params, batch

def serving():
    return {"fun": lambda w, x: x @ w, "args": training()[2:], "resident_argnums": 0}

def wrong():
    return 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def value(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    nodes = [
        helper.make_node("Gemm", [NAME, "w", "bias"], ["h"], name="dense"),
        helper.make_node("Relu", ["h"], ["file"]),
    ]
    inputs, outputs = [value("bias", [3]), value(NAME, ["batch", 4])], [value("file", ["batch", 3])]
    graph = helper.make_graph(nodes, "g", inputs, outputs, [numpy_helper.from_array(WEIGHTS, "w")])
    monkeypatch.chdir(tmp_path)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "m.onnx")
    np.save("x.npy", X)
    np.save("bias.npy", BIAS)
    np.savez("all.npz", **{NAME: X, "bias": BIAS})
    Path("train.py").write_text(TRAINING)


@pytest.fixture
def cli(capsys):
    def call(line, status=0):
        returned = main(line.split() if isinstance(line, str) else line)
        out, err = capsys.readouterr()
        assert returned == status, err
        return out + err

    return call


def test_run_takes_files_as_people_save_them(cli):
    np.save("données = 1.npy", np.asfortranarray(X, ">f8"))
    Path("BIAS.NPY").write_bytes(Path("bias.npy").read_bytes())
    np.savez_compressed("unnamed.npz", X)
    for inputs in (
        ["all.npz"],
        [f"{NAME}=données = 1.npy", "BIAS.NPY"],
        ["-i", f"{NAME}=unnamed.npz", "--input", "bias=all.npz"],
    ):
        assert "file: float32[2, 3]" in cli(["run", "m.onnx", "-o", "out.npz", *inputs])
        with np.load("out.npz") as saved:
            np.testing.assert_allclose(saved["file"], EXPECTED, rtol=1e-6)
        os.remove("out.npz")


def test_report_saves_every_format_and_equals_the_library(cli):
    saving = "--json r.json --html r.html --csv r.csv --trace r.trace"
    printed = cli(f"report m.onnx --shape {NAME}=8x4 --target bow --partials float16 {saving}")
    options = ipusim.Options(partials="float16")
    expected = ipusim.load("m.onnx", shapes={"batch": 8}, target="bow", options=options).report()
    assert printed.startswith(str(expected)) and ipusim.Report.load("r.json") == expected
    assert (
        "node dense" in Path("r.html").read_text("utf-8") and "dense" in Path("r.csv").read_text()
    )
    assert json.loads(Path("r.trace").read_text())["traceEvents"]
    assert cli("report r.json").strip() == str(expected)


def test_budgets_and_diff_fail_by_exit_status(cli):
    cli("report m.onnx --shape batch=8 --shape bias=3 --json small.json --require-fit")
    printed = cli("report m.onnx --shape batch=100000000 --json large.json")
    assert "does not fit" in printed and "node dense" in printed
    assert "does not fit" in cli("report large.json --require-fit", status=1)

    cli("report small.json --require-verdict fits")
    assert '"overflows"' in cli("report large.json --require-verdict tight", status=1)

    cycles = ipusim.Report.load("small.json").cycles
    cli(f"report small.json --max-cycles {cycles} --max-tile-bytes 600KiB --max-seconds 5ms")
    assert "cycles is" in cli(f"report small.json --max-cycles {cycles - 1}", status=1)
    assert "peak_tile_bytes is" in cli("report small.json --max-tile-bytes 10", status=1)
    assert "seconds is" in cli("report small.json --max-seconds 1us", status=1)

    assert re.search(r"fits +yes +no", cli("diff small.json large.json"))
    assert "seconds grew" in cli("diff small.json large.json --max-slowdown 5%", status=1)
    cli("diff small.json small.json --max-slowdown 0 --max-memory-growth 0")


def test_a_python_file_describes_a_training_step(cli):
    assert "samples/s" in cli("report train.py:training --accumulation 4")
    assert "loop" in cli("ir train.py:training --accumulation 4")
    assert "loop" not in cli("ir train.py:training --accumulation 4 --checkpoint forward")


def test_saved_ir_is_a_source_too(cli):
    cli("ir m.onnx --shape batch=8 --checkpoint imported -o graph.json")
    assert cli("report graph.json") == cli("report m.onnx --shape batch=8")
    assert cli("ir graph.json --format dot").startswith("digraph")
    assert "Schedule()" in cli("ir graph.json --passes")


@pytest.mark.parametrize("source", ["train.py:training", "m.onnx --shape batch=65536"])
def test_plan_prints_flags_that_give_its_report(cli, source):
    printed = cli(f"plan {source} --ipus 2 --partials float16 --trials 6 --json planned.json")
    fastest = printed.splitlines()[1]
    cli(f"report {source} --json again.json {fastest[fastest.index('--') :]}")
    assert ipusim.Report.load("planned.json") == ipusim.Report.load("again.json")
    assert "Planning" in printed and "--partials float16" in fastest


def test_plan_takes_a_goal_for_inference_alone(cli):
    cli("plan train.py:serving --goal latency --trials 3 --quiet --json served.json")
    assert ipusim.Report.load("served.json").host_bytes == 2 * 64 * 32 * 4  # no weights
    assert "is for inference" in cli("plan train.py:training --goal latency", status=2)


def test_plan_fails_by_exit_status_when_nothing_fits(cli):
    Path("tiny.toml").write_text("tiles = 2\nbytes_per_tile = 1024")
    assert "No plan fits" in cli("plan train.py:training --target tiny.toml --quiet", status=1)


def test_a_printed_target_loads_again(cli):
    assert all(name in cli("targets") for name in ("gc2", "gc200", "bow", "c600", "bow-pod16"))
    Path("mine.toml").write_text(cli("targets bow-pod16"))
    assert ipusim.target("mine.toml") == ipusim.target("bow-pod16")


def test_flags_stand_for_options():
    options = ipusim.Options(
        replicas=4,
        ipus_per_replica=3,
        outline=False,
        pipeline=True,
        offload=("weights", "activations"),
        stage_cuts=(0.25, 0.5),
        matmul_serialization=("output_channels", 4),
        available_memory_proportion=0.2,
        merge_updates=1000,
        overlap_streams={"inputs/x": "inner_loop", "result/y": "all_loops"},
    )
    arguments = parse(["ir", "m.onnx", *flags.as_flags(options).split()])
    assert ipusim.Options(**flags.given_options(arguments)) == options


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("reprot m.onnx", "Did you mean 'report'"),
        ("report", "required: SOURCE"),
        ("report missing.onnx", "missing.onnx"),
        ("report cut.onnx", "cut.onnx"),
        ("report x.npy", "x.npy"),
        ("report m.onnx", "--shape"),
        ("report m.onnx --shape batch=many", "whole numbers"),
        ("report m.onnx --shape bacth=8", "Did you mean 'batch'"),
        ("report m.onnx --target gc20", "Did you mean 'gc2"),
        ("report m.onnx --replcas 2", "Did you mean '--replicas'"),
        ("report m.onnx --replicas 0", "replicas must be"),
        ("report m.onnx --recompute atuo", "Did you mean 'auto'"),
        ("report m.onnx --max-cycles lots", "not a number"),
        ("report m.onnx --json m.onnx", "reads it"),
        ("report m.onnx --html nowhere/r.html", "folder does not exist"),
        ("report r.json --replicas 2", "saved report keeps"),
        ("report train.py", "train.py:training"),
        ("report train.py:trainig", "Did you mean 'training'"),
        ("report train.py:wrong", "must return"),
        ("run m.onnx x.npy -o out.npz", "Cannot tell which input"),
        ("run m.onnx bias.npy -o out.npz", "missing"),
        ("run m.onnx all.npz bias.npy -o out.npz", "given twice"),
        ("run m.onnx all.npz bais=x.npy -o out.npz", "Did you mean 'bias'"),
        (f"run m.onnx {NAME}=bias.npy bias.npy -o out.npz", "shape"),
        (f"run m.onnx {NAME}=objects.npy -o out.npz", "does not unpickle"),
        ("run m.onnx train.py -o out.npz", "not a .npy or .npz"),
        ("run m.onnx gone.npz -o out.npz", "Cannot read gone.npz"),
        ("run m.onnx all.npz -o out.txt", ".npz"),
        ("diff m.onnx m.onnx", "not a saved report"),
        ("plan graph.json", "Give the model"),
        ("exec gone.py", "no Python file"),
    ],
)
def test_bad_input_gets_one_clear_error(cli, line, cause):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:60])
    np.save("objects.npy", np.array([{}], object))
    printed = cli(line, status=2)
    assert printed.startswith("ipusim: error: ") and cause in printed
    assert "traceback" not in printed.lower() and not Path("out.npz").exists()


def test_fuzzed_array_files_are_read_or_refused():
    rng, outcomes = random.Random(0), set()
    compressed = io.BytesIO()
    np.savez_compressed(compressed, x=X)
    originals = [Path("x.npy").read_bytes(), Path("all.npz").read_bytes(), compressed.getvalue()]
    for _ in range(300 * int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))):
        data = bytearray(rng.choice(originals))
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path("fuzzed").write_bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        try:
            outcomes.update(map(type, arrays.read_inputs(["fuzzed"], ["x"]).values()))
        except ipusim.Error:
            outcomes.add("refused")
    assert outcomes == {np.ndarray, "refused"}


def test_an_interrupted_run_leaves_the_old_output(cli, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    Path("out.npz").write_text("old")
    before = sorted(os.listdir())
    monkeypatch.setattr(np.lib.format, "write_array", interrupt)
    assert "interrupted" in cli("run m.onnx all.npz -o out.npz", status=130)
    assert Path("out.npz").read_text() == "old" and sorted(os.listdir()) == before


def test_the_demo_learns_and_reports(cli):
    printed = cli("demo --steps 60")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 4 and "on gc200: fits" in printed


def python(*words):
    environment = os.environ | {"PYTHONPATH": str(Path(ipusim.__file__).parents[1])}
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment)


def test_commands_that_need_no_jax_do_not_load_it():
    done = python("-X", "importtime", "-m", "ipusim", "targets")
    assert done.returncode == 0 and "gc200" in done.stdout and " jax" not in done.stderr


def test_exec_names_the_line_of_an_error():
    Path("script.py").write_text(
        "import sys, popxl\nprint(__file__, *sys.argv)\npopxl.variable(1.0)"
    )
    done = python("-m", "ipusim", "exec", "script.py")
    assert done.stdout.split() == [str(Path("script.py").absolute()), "script.py"]
    assert "script.py:3" in done.stderr


def test_exec_runs_a_script_that_imports_popxl():
    Path("beside.py").write_text("STATUS = 7")
    Path("script.py").write_text(
        "import sys, beside, popart, popxl\n"
        "print(__name__, popxl.__name__, popart.__name__, *sys.argv[1:])\n"
        "sys.exit(beside.STATUS)"
    )
    done = python("-m", "ipusim", "exec", "script.py", "--target", "x", "-h")
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout.split() == [
        "__main__",
        "ipusim.popxl",
        "ipusim.popart",
        "--target",
        "x",
        "-h",
    ]
