"""Files that a release wrote still open. Add a file for each new version; never rewrite one."""

from pathlib import Path

import numpy as np
import optax
import pytest

import ipusim

HERE = Path(__file__).parent
PARAMS, BATCH = {"w": np.float32([1, 2])}, np.float32([[3, 4]])


def trainer():
    optimizer, options = optax.sgd(0.5, momentum=0.9), ipusim.Options(seed=7)
    return ipusim.Trainer(lambda params, x: (x @ params["w"]).mean(), optimizer, options=options)


def test_a_checkpoint_after_one_step():
    state = trainer().restore(HERE / "checkpoint_v1.safetensors", PARAMS)
    assert (state.step, state.seed, state.params["w"].tolist()) == (1, 7, [-0.5, 0])
    assert state.optimizer_state[0].trace["w"].tolist() == [3, 4]


@pytest.mark.parametrize("name", ["checkpoint_v1_narrow", "checkpoint_v2"])
def test_a_checkpoint_of_narrow_types(name):
    types = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "complex64", "float32")
    params = {dtype: np.array([[1, -2, 0.5], [4, 0, 3]]).astype(dtype) for dtype in types}
    state = ipusim.Trainer(np.dot, optax.sgd(0.5)).restore(HERE / f"{name}.safetensors", params)
    for dtype, x in params.items():
        assert (state.params[dtype].dtype, state.params[dtype].tolist()) == (x.dtype, x.tolist())


def test_a_report():
    report = ipusim.Report.load(HERE / "report_v1.json")
    assert report.fits and report.target.tiles == 4 and report.name == "negate"
    assert report.cycles == sum(report.cycles_by("op").values()) > 0


def test_a_target():
    target = ipusim.target(HERE / "target_v1.toml")
    assert (target.tiles, target.bytes_per_tile) == (4, 638_976)


def test_a_prepared_pipeline_of_version_1_gets_its_ports_and_purposes():
    program = ipusim.ir.from_json((HERE / "pipeline_v1.json").read_bytes())
    assert program.port("x") == ipusim.ir.Port(batch_axis=0, per_replica=True)
    assert program.roles == {"w0": "weights", "w1": "weights"}
    tensors = [x for graph in program.graphs() for x in graph.tensors()]
    stashes = [x for x in tensors if x.purpose is ipusim.ir.Purpose.STASH]
    assert stashes and stashes == [x for x in tensors if x.name.startswith("stash/")]
    assert [op.steady for op in program.ops() if op.kind == "loop"] == [True]
