"""The smaller parts of PopART's interface: queries, settings, and a session's other programs."""

import numpy as np
import pytest

from ipusim import popart
from ipusim.ir.errors import IpusimWarning
from ipusim.popart import popart_core
from tests.popart.running import GRADIENT, SUM, Model, assert_same, normal, run, weights_of

Refused = popart.popart_exception


def test_supported_operations():
    public, everything = (set(popart.getSupportedOperations(each)) for each in (False, True))
    named = popart.OperatorIdentifier
    assert {named("ai.onnx", "Clip", 6), named("ai.graphcore", "Gelu", 1)} <= public < everything
    assert named("ai.onnx", "Einsum", 12) in everything - public
    missing = popart.getUnsupportedOperations(11)
    assert named("ai.onnx", "NonZero", 9) in missing and everything.isdisjoint(missing)
    data, shape = popart.getSupportedOperationsDefinition()[named("ai.onnx", "Reshape", 5)].inputs
    assert (data.constant, shape.constant) == (False, True)
    assert shape.supportedTensors == [popart.DataType.INT64]


def test_names_versions_and_devices():
    assert popart_core.ScatterReduction is popart.ScatterReduction
    assert popart.versionString().startswith(popart.__version__) and popart.packageHash()
    assert isinstance(popart.Builder().aiOnnx, popart.AiOnnxOpset10)
    assert popart.Patterns(["AbsGradOp"]).isPatternEnabled("AbsGradOp")
    for each in popart.SyncPattern:
        assert popart.syncPatternFromString(popart.syncPatternToString(each)) is each
    manager = popart.DeviceManager()
    offline = manager.createOfflineIpuFromSystemString("ipu1", 2)
    assert (offline.tilesPerIpu, offline.numIpus) == (1216, 2)
    with pytest.warns(IpusimWarning, match="powers of two"):
        manager.acquireAvailableDevice(3)


@pytest.mark.parametrize(
    ("kind", "groups"),
    [("Consecutive", [[0, 1], [2, 3], [4, 5]]), ("Orthogonal", [[0, 3], [1, 4], [2, 5]])],
)
def test_variable_settings_describe_their_groups(kind, groups):
    settings = popart.VariableSettings(popart.CommGroup(popart.CommGroupType[kind], 2))
    assert settings.groups(6) == groups
    assert settings.shapeOnReplica(settings.shapeOnHost([5], 6), 6, "w") == [5]
    with pytest.raises(Refused, match="3 groups"):
        settings.shapeOnReplica([2, 5], 6, "w")


def test_collectives_take_a_group_from_around_them_and_the_sdks_attributes():
    m = Model()
    x = m.builder.addInputTensor("FLOAT", [], "x")
    with m.builder.commGroup(popart.CommGroupType.Consecutive, 2):
        sums = m.graphcore.replicatedallreduce([x])
    stored = {"__collectiveOperator": popart.CollectiveOperator.Max.value}
    (largest,) = m.builder.customOp("ReplicatedAllReduce", 1, "ai.graphcore", [x], stored)
    m.inputs["x"] = np.float32([1, 2, 3, 4])
    results = m.run([sums, largest], ipus=4, enableReplicatedGraphs=True, replicatedGraphCount=4)
    assert [y.tolist() for y in results.values()] == [[3, 3, 7, 7], [4] * 4]


def test_checkpoints_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("POPART_DOT_CHECKS", "FWD0")
    m = Model()
    m.session([m.onnx.relu([m.input(normal(2))])], dotChecks={"final"}, logDir=str(tmp_path))
    drawn = {path.name: path.read_text()[:7] for path in tmp_path.iterdir()}
    assert drawn == {"Fwd0.dot": "digraph", "Final.dot": "digraph"}


def test_too_small_a_device_is_refused_as_it_is_prepared():
    m = Model()
    m.builder.virtualGraph(y := m.onnx.relu([m.input(normal(2))]), 2)
    with pytest.raises(Refused, match="need 3 IPUs"):
        m.session([y], ipus=2, virtualGraphMode=popart.VirtualGraphMode.Manual)


def test_a_recurrent_layers_batch_is_serialised_along_its_own_axis():
    m = Model()
    y, _ = m.graphcore.lstm([m.input(normal(3, 2, 1)), m.weight(normal(4, 3, 2))])
    parts = m.run([y], batchSerializationSettings=popart.BatchSerializationSettings(2))
    assert_same(parts[y], m.run([y])[y])


def test_the_forward_only_program_reads_the_trained_weights_and_leaves_them():
    m, w, data = Model(), normal(3), normal(4, 3)
    with m.builder.virtualGraph(0):
        y = m.onnx.mul([m.builder.addInputTensor("FLOAT", [3], "x"), m.weight(w, "w")])
    with m.builder.virtualGraph(1):
        loss = m.graphcore.identityloss([y], SUM)
    session = m.session(
        [y, loss, GRADIENT + "w"],
        loss,
        ipus=2,
        virtualGraphMode=popart.VirtualGraphMode.Manual,
        enablePipelining=True,
        enableGradientAccumulation=True,
        accumulationFactor=4,
        createImplicitPipeliningFwdOnlyProgram=True,
    )
    anchors = run(session, {"x": data})
    session.run("implicitPipeliningFwdOnly", io := popart.PyStepIO({"x": data}, anchors))
    trained = w - 0.1 * data.sum(0)
    assert_same(anchors[y], data * trained)
    assert_same(*weights_of(session, "w"), trained)
    with pytest.raises(Refused, match="no program 'other'"):
        session.run("other", io)
