"""The options by which PopART prepares a program: the graph changes, and the values do not."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import popart
from ipusim._graphcore import strictness
from tests.popart.running import SUM, Model, assert_same, normal, run, weights_of

OFF = popart.TensorStorage.OffChip
ON = popart.ReplicatedTensorSharding.On
PHASES = popart.VirtualGraphMode.ExecutionPhases
SIZES = {"small": (4, 8), "large": (8, 16), "last": (16, 8)}


def network(rows=(), marks=lambda model, n: model.builder.nameScope(str(n))):
    model = Model()
    y = model.builder.addInputTensor(popart.TensorInfo("FLOAT", [6, 4]), "x")
    model.inputs["x"], model.results = normal(*rows, 6, 4), []
    for n, (name, shape) in enumerate(SIZES.items()):
        weight = model.weight(normal(*shape) / 4, name)
        with marks(model, n):
            y = model.onnx.tanh([model.onnx.matmul([y, weight])])
            model.results.append(y)
            loss = model.graphcore.l1loss([y], 1.0, SUM) if name == "last" else None
    return model, loss


def trained(model, loss, **fields):
    optimizer = popart.SGD({"defaultLearningRate": (0.01, True), "defaultMomentum": (0.9, True)})
    session = model.session([loss], loss, optimizer, **fields)
    for _ in range(2):
        run(session, model.inputs)
    return session._prepared.program, weights_of(session, *SIZES)


def changed(rows=(), shared=None, model=None, **fields):
    """The prepared program, after checking it against the same run without `fields`."""
    program, weights = trained(*(model or network(rows)), **(shared or {}), **fields)
    for actual, expected in zip(weights, trained(*network(rows), **(shared or {}))[1], strict=True):
        assert_same(actual, expected)
    return program


def remote(program):
    return {buffer.name for buffer in program.buffers() if buffer.space == "remote"}


def settings(*location, **thresholds):
    return popart.TensorLocationSettings(popart.TensorLocation(*location), **thresholds)


def test_a_threshold_keeps_small_weights_on_the_chip_and_an_override_beats_it():
    program = changed(
        weightTensorLocationSettings=settings(OFF, popart.TileSet.IO, minElementsForOffChip=100),
        tensorLocationSettingsOverride={
            "last": popart.TensorLocation(),
            "Accl___small": popart.TensorLocation(OFF),
        },
        numIOTiles=32,
    )
    assert remote(program) == {"large", "Accl___small"}
    assert {op.buffer.name for op in program.transfers() if op.settings.tile_set == "io"} == {
        "large"
    }


def test_activations_go_by_their_size_or_by_their_mark():
    def shapes(program):
        return {each.shape for each in program.buffers() if each.space == "remote"}

    large = settings(OFF, minElementsForOffChip=50)
    assert shapes(changed(activationTensorLocationSettings=large)) == {(6, 16)}
    model, loss = network()
    model.builder.outputTensorLocation(model.results[0], popart.TensorLocation(OFF))
    assert shapes(changed(model=(model, loss))) == {(6, 8)}


REPLICATED = {"ipus": 2, "enableReplicatedGraphs": True, "replicatedGraphCount": 2}
ACCUMULATED = REPLICATED | {"enableGradientAccumulation": True, "accumulationFactor": 3}


@pytest.mark.parametrize("kind", ["optimizerState", "weight"])
def test_only_tensors_past_the_threshold_are_sharded(kind):
    location = settings(ON, minElementsForReplicatedTensorSharding=100)
    program = changed((2,), REPLICATED, **{f"{kind}TensorLocationSettings": location})
    sharded = {name for name, port in program.ports.items() if port.shard_of or port.splits}
    assert {name.removeprefix("Accl___") for name in sharded} == {"large", "last"}
    assert ("large" in sharded) == (kind == "weight")
    assert [op.output.size for op in program.ops() if op.kind == "all_reduce"] == [32]


def test_sharded_accumulators_leave_the_weights_whole():
    program = changed((3, 2), ACCUMULATED, accumulatorTensorLocationSettings=settings(ON))
    (loop,) = (op for op in program.main.ops if op.kind == "loop")
    assert sum(op.kind == "reduce_scatter" for op in loop.body.ops) == 3
    assert not any(port.splits for port in program.ports.values())


def test_phases_take_their_stages_and_move_only_what_is_asked():
    phases = popart.ExecutionPhaseSettings(phases=3)
    program = changed(ipus=2, virtualGraphMode=PHASES, executionPhaseSettings=phases)
    assert not remote(program)
    assert {op.settings.ipu for op in program.ops() if op.kind == "matmul"} == {0, 1}


@pytest.mark.parametrize(
    ("mode", "at_peak", "sizes"),
    [("AutoTight", 0, {100, 88}), ("AutoLoose", 10**6, {256}), ("AutoLoose", 0, set())],
)
def test_updates_merge_tightly_or_loosely(mode, at_peak, sizes):
    threshold = 400 if mode == "AutoTight" else 600 if at_peak else 0
    program = changed(
        mergeVarUpdate=popart.MergeVarUpdateType[mode],
        mergeVarUpdateMemThreshold=threshold,
        looseThresholdAtPeak=at_peak,
    )
    flat = (op.output for op in program.ops() if op.kind == "add")
    assert {y.size for y in flat if y.rank == 1} == sizes


def test_each_kind_of_collective_merges_on_its_own():
    def reductions(**kinds):
        merging = popart.ReplicatedCollectivesSettings(**kinds)
        program = changed((2,), REPLICATED, replicatedCollectivesSettings=merging)
        return sum(op.kind == "all_reduce" for op in program.ops())

    assert reductions(mergeAllGatherCollectives=True) == 3
    assert reductions(mergeAllReduceCollectives=True) == 1


def test_a_custom_transform_runs_at_its_checkpoint():
    model = Model()
    x = model.input(normal(4))
    y = model.onnx.add([model.onnx.exp([x]), model.onnx.exp([x])])
    chosen = popart.ExperimentalSettings({"Fwd0": ["MergeDuplicateOps", "Unknown"]})
    with pytest.warns(ipusim.IpusimWarning, match="Unknown at Fwd0"):
        session = model.session([y], experimentalSettings=chosen)
    assert [op.kind for op in session._prepared.at("imported").ops()].count("exp") == 1
    assert_same(run(session, model.inputs)[y], 2 * np.exp(normal(4)))


def test_a_model_carries_its_settings_under_the_sdks_keys():
    builder = popart.Builder()
    shared = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    builder.addInputTensor(popart.TensorInfo("FLOAT", [2]), shared, "x")
    builder.embedReplicationFactor(4)
    builder.getModelProto()
    entries = onnx.load_from_string(builder.getModelProto()).metadata_props
    found = {each.key: each.value for each in entries}
    assert len(found) == len(entries)
    assert found.items() >= {"__replicated_stream_mode/x": "1", "__replicationFactor": "4"}.items()


AUTO = {"virtualGraphMode": popart.VirtualGraphMode.Auto, "ipus": 2}


@pytest.mark.parametrize(
    ("cause", "fields"),
    [
        ("add up to 1", AUTO | {"virtualGraphSplitRatios": [1.0, 3.0]}),
        ("needs 3 micro-batches", AUTO | {"enablePipelining": True, "steps": 2}),
        (
            "negative",
            {"mergeVarUpdate": popart.MergeVarUpdateType.AutoLoose, "looseThresholdAtPeak": -1},
        ),
        ("need virtual graphs", {"virtualGraphMode": PHASES}),
        (
            "in phase 2",
            {
                "virtualGraphMode": PHASES,
                "executionPhaseSettings": popart.ExecutionPhaseSettings(2, 1),
            },
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Without gradient accumulation")
def test_what_the_sdk_refuses_warns_unless_strict(cause, fields, monkeypatch):
    model, loss = network(marks=lambda model, n: model.builder.executionPhase(n))
    with pytest.warns(ipusim.IpusimWarning, match=cause):
        model.session([loss], loss, **fields)
    monkeypatch.setattr(strictness, "is_strict", True)
    with pytest.raises(popart.popart_exception, match=cause):
        model.session([loss], loss, **fields)


HOST = """
import os, sys
import numpy as np
import ipusim

index = int(sys.argv[2])
ipusim.hosts.join(sys.argv[1], 2, index)
from tests.popart.test_preparation import *

model, loss = network((4,))
model.inputs["x"] = model.inputs["x"][2 * index : 2 * index + 2]
spread = dict(enableDistributedReplicatedGraphs=True, globalReplicationFactor=4)
session = model.session([loss], loss, **REPLICATED, **spread, globalReplicaOffset=2 * index)
session.writeWeights(popart.PyWeightsIO({"small": normal(4, 8) / 4 * index}))
session.broadcastWeights(1)
losses = run(session, model.inputs)[loss]
np.savez(f"{sys.argv[3]}/{index}.npz", losses, *weights_of(session, *SIZES))
"""


@pytest.mark.slow
def test_instances_on_two_hosts_train_as_one_session(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    commands = ([sys.executable, "-c", HOST, address, str(index), tmp_path] for index in range(2))
    hosts = [subprocess.Popen(c, cwd=Path(__file__).parents[2], env=environment) for c in commands]
    try:
        assert [host.wait(timeout=120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    model, loss = network((4,))
    whole = model.session([loss], loss, **REPLICATED | {"ipus": 4, "replicatedGraphCount": 4})
    losses = run(whole, model.inputs)[loss].reshape(2, 2)
    for index in range(2):
        found = np.load(tmp_path / f"{index}.npz").values()
        for actual, expected in zip(
            found, [losses[index], *weights_of(whole, *SIZES)], strict=True
        ):
            assert_same(actual, expected)


def test_an_instance_without_its_peers_says_how_to_join_them():
    model, loss = network((2,))
    spread = REPLICATED | {"enableDistributedReplicatedGraphs": True}
    assert model.session([loss], loss, **spread, globalReplicationFactor=2).replicationFactor == 2
    with pytest.raises(popart.popart_exception, match=r"hosts\.join"):
        model.session([loss], loss, **spread, globalReplicationFactor=4)
