"""Data flow, host arrays, weights and devices."""

import json

import numpy as np
import onnx
import pytest

from ipusim import popart
from ipusim.ir.errors import IpusimWarning
from tests.popart.running import (
    GRADIENT,
    SUM,
    Model,
    assert_same,
    device,
    normal,
    options,
    run,
    weights_of,
)

Refused, Returns = popart.popart_exception, popart.AnchorReturnType
W = normal(3)


def product():
    """The loss is the sum of x * w, so the gradient of w is x."""
    m = Model()
    y = m.onnx.mul([m.input(normal(3, seed=1), "x"), m.weight(W, "w")])
    return m, y, m.graphcore.identityloss([y], SUM)


@pytest.mark.parametrize("mean", [False, True])
def test_anchors_over_steps_micro_batches_and_replicas(mean):
    m, _, loss = product()
    data = m.inputs["x"] = normal(4, 3, 2, 3)
    copies = [m.onnx.identity(["x"]) for _ in range(3)]
    kinds = [Returns("EveryN", 2), Returns("final"), Returns("Sum")]
    anchors = dict(zip(copies, kinds, strict=True))
    anchors |= {id: Returns("All") for id in ("x", GRADIENT + "w", "Accum___w")}
    session = m.session(
        anchors,
        loss,
        steps=4,
        ipus=2,
        enableReplicatedGraphs=True,
        replicatedGraphCount=2,
        enableGradientAccumulation=True,
        accumulationFactor=3,
        accumulationAndReplicationReductionType=popart.ReductionType.Mean if mean else SUM,
    )
    results = run(session, {"x": data.ravel()})
    totals = data.sum(1, keepdims=True).repeat(3, 1)
    every_second = data.reshape(12, 2, 3)[1::2].reshape(2, 3, 2, 3)
    for id, expected in zip(
        anchors, [every_second, data[-1, -1], data.sum((0, 1)), data, data, totals], strict=True
    ):
        assert_same(results[id], expected, id)
    assert_same(weights_of(session, "w")[0], W - 0.1 * data.sum((0, 1, 2)) / (6 if mean else 1))
    assert (session.replicationFactor, session.accumulationFactor) == (2, 3)


def test_data_flow():
    flow = popart.DataFlow(4, ["a"], Returns("EveryN", 2))
    assert (flow.batchesPerStep(), flow.anchors(), flow.nAnchors()) == (4, ["a"], 1)
    assert flow.isAnchored("a") and not flow.isAnchored("b")
    assert (flow.art("a").id(), flow.art("a").rp()) == (popart.AnchorReturnTypeId.EveryN, 2)
    for call in [
        lambda: popart.DataFlow(0, []),
        lambda: popart.DataFlow(3, {"a": Returns("EveryN", 2)}),
        lambda: Returns("Some"),
        lambda: Returns("EveryN"),
        lambda: Returns("All", 2),
    ]:
        with pytest.raises(Refused):
            call()


def test_wide_types_and_unit_axes():
    m = Model()
    x, whole = m.input(np.ones((1, 2))), m.input(np.array([[7]]))
    y = m.onnx.add([whole, whole])
    session = m.session([y, GRADIENT + x], m.graphcore.identityloss([x]))
    results = run(session, m.inputs)
    assert_same(results[y], np.array([[14]]))
    assert_same(results[GRADIENT + x], np.full((1, 2), 0.5))
    with pytest.raises(Refused, match="narrowing"):
        run(session, m.inputs | {whole: np.array([2**40])})
    with pytest.raises(Refused, match="enableSupportedDataTypeCasting"):
        m.session([y], enableSupportedDataTypeCasting=False)


def test_step_io():
    m, y, _ = product()
    m.input(W, "unused")
    session, data = m.session([y], steps=2), normal(2, 3)
    anchors = session.initAnchorArrays()
    for inputs, outputs, message in [
        ({"x": W}, anchors, "Expected 6, but received 3"),
        ({"x": data}, {y: W.copy()}, "output elements"),
        ({"x": data, "z": W}, anchors, "no tensor 'z'"),
        ({}, anchors, "input 'x'"),
        ({"x": data}, {}, "anchor"),
    ]:
        with pytest.raises(Refused, match=message):
            session.run(popart.PyStepIO(inputs, outputs))
    short = popart.PyStepIO({"x": W}, anchors)
    short.enableRuntimeAsserts(False)
    session.run(short)
    assert_same(anchors[y], np.stack([W * W] * 2))

    rows, targets, done = iter(data), iter(anchors[y]), []
    session.run(
        popart.PyStepIOCallback(
            lambda *_: next(rows), done.append, lambda _: next(targets), done.append
        )
    )
    assert_same(anchors[y], data * W)
    assert done == ["x", "x", y, y]


def test_broadcast_inputs_and_grouped_weights():
    m, rows = Model(), normal(2, 3)
    shared = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    x = m.builder.addInputTensor(popart.TensorInfo(W), shared, "x")
    pairs = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Consecutive, 2))
    y = m.onnx.mul([x, m.builder.addInitializedInputTensor(rows, pairs, "w")])
    session = m.session(
        [y],
        m.graphcore.identityloss([y], SUM),
        popart.SGD({"defaultMomentum": (0.5, True)}),
        ipus=4,
        enableReplicatedGraphs=True,
        replicatedGraphCount=4,
    )
    assert_same(run(session, {x: W})[y], rows.repeat(2, 0) * W)
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({"w": (trained := np.empty_like(rows))}))
    assert_same(trained, rows - 0.2 * W)


def test_the_host_keeps_its_own_weights(tmp_path):
    m, y, loss = product()
    x, original = m.inputs["x"], m.builder.getModelProto()
    session = popart.TrainingSession(
        original, popart.DataFlow(1, [y]), loss, popart.ConstSGD(0.1), device()
    )
    with pytest.raises(Refused, match="prepareDevice"):
        session.weightsFromHost()
    session.prepareDevice()
    with pytest.raises(Refused, match="weightsFromHost"):
        run(session, m.inputs)
    session.weightsFromHost()
    run(session, m.inputs)
    session.readWeights(popart.PyWeightsIO({"w": (stale := np.empty_like(W))}))
    assert_same(stale, W)
    session.modelToHost(tmp_path / "trained.onnx")
    (saved,) = onnx.load(tmp_path / "trained.onnx").graph.initializer
    assert_same(onnx.numpy_helper.to_array(saved), W - 0.1 * x)

    session.writeWeights(popart.PyWeightsIO({"w": 2 * W}))
    assert_same(run(session, m.inputs)[y], (W - 0.1 * x) * x)
    session.weightsFromHost()
    assert_same(run(session, m.inputs)[y], 2 * W * x)
    m.weight(W, "extra")
    with pytest.raises(Refused, match="extra"):
        session.resetHostWeights(m.builder.getModelProto())
    session.resetHostWeights(m.builder.getModelProto(), True)
    session.weightsFromHost()
    assert_same(run(session, m.inputs)[y], W * x)


def test_inference_weights_are_constant_by_default():
    m, y, _ = product()
    new = popart.PyWeightsIO({"w": 2 * W})
    with pytest.raises(Refused, match="constantWeights"):
        m.session([y]).writeWeights(new)
    session = m.session([y], constantWeights=False)
    session.writeWeights(new)
    session.weightsFromHost()
    assert_same(run(session, m.inputs)[y], 2 * W * m.inputs["x"])


def test_input_shape_info():
    b = popart.Builder()
    y = b.aiOnnx.neg([b.addInputTensor("FLOAT", [-1], "x")])
    arguments = b.getModelProto(), popart.DataFlow(1, [y]), device()
    with pytest.raises(Refused, match="InputShapeInfo"):
        popart.InferenceSession(*arguments)
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo(W))
    assert popart.InferenceSession(*arguments, shapes).getInfo(y).shape() == [3]


def test_refusals():
    m, y, loss = product()
    aside = m.onnx.neg([y])
    for anchors, target, setting, message in [
        ([], None, {}, "anchor"),
        (["Mul:1"], None, {}, "Mul:0"),
        ([GRADIENT + y], None, {}, "training session"),
        ([GRADIENT + aside], loss, {}, "does not depend"),
        ([y], y, {}, "scalar"),
        ([y], "nothing", {}, "loss tensor"),
        ([y], None, {"enableGradientAccumulation": True}, "training"),
        ([y], None, {"enableReplicatedGraphs": True, "replicatedGraphCount": 2}, "divisible"),
        ([y], loss, {"enablePipelining": True}, "Pipelining"),
        ([y], loss, {"virtualGraphMode": popart.VirtualGraphMode.Manual}, "no op"),
        ([y], loss, {"patterns": popart.Patterns(["InPlace"])}, "mandatory"),
    ]:
        with pytest.raises(Refused, match=message):
            m.session(anchors, target, **setting)
    with pytest.raises(AttributeError):
        options(enableOutline=True)
    with pytest.raises(TypeError, match="VirtualGraphMode"):
        options(virtualGraphMode="Auto")


def test_options_for_poplar_alone_get_one_warning():
    m, y, _ = product()
    with pytest.warns(IpusimWarning, match="engineOptions, cachePath") as caught:
        session = m.session([y], engineOptions={"a": "b"}, cachePath="cache")
    assert len(caught) == 1
    with pytest.warns(IpusimWarning, match="no random"):
        session.setRandomSeed(1)


def test_devices(tmp_path):
    manager = popart.DeviceManager()
    with manager.acquireAvailableDevice(4) as hardware:
        assert (hardware.numIpus, hardware.tilesPerIPU, hardware.isAttached) == (4, 1472, True)
    assert not hardware.isAttached
    assert manager.acquireDeviceById(manager.enumerateDevices(numIpus=2)[0].id).numIpus == 2

    m, y, _ = product()
    arguments = m.builder.getModelProto(), popart.DataFlow(1, [y])
    offline = popart.InferenceSession(*arguments, manager.createOfflineIPUDevice({}))
    offline.prepareDevice()
    offline.compileAndExport(tmp_path / "exported")
    offline.loadExecutable(tmp_path / "exported")
    with pytest.raises(Refused, match="Offline"):
        run(offline, m.inputs)

    large = m.onnx.exp([m.builder.addInputTensor("FLOAT", [2**30])])
    session = popart.InferenceSession(
        m.builder.getModelProto(), popart.DataFlow(1, [large]), hardware
    )
    assert not session.report().fits
    with pytest.raises(popart.OutOfMemoryException):
        session.prepareDevice()
    with pytest.raises(Refused, match="another model"):
        session.loadExecutable(tmp_path / "exported")


def test_reports_and_the_serialized_ir():
    m = Model()
    y = m.onnx.relu([m.onnx.matmul([m.input(normal(2, 3), "x"), m.input(normal(3, 2))], "layer")])
    session = m.session(
        [y],
        steps=2,
        instrumentWithHardwareCycleCounter=True,
    )
    run(session, {id: np.stack([x, x]) for id, x in m.inputs.items()})
    assert session.getCycleCount() == session.report().cycles > 0
    ops = json.loads(session._serializeIr(popart.IrSerializationFormat.JSON))["maingraph"]
    matmul, relu = (op for op in ops if op["name"] and op["type"] in ("MatMul", "Relu"))
    assert (matmul["name"], relu["type"]) == ("layer", "Relu")
    assert matmul["inputs"][0] == {"name": "x", "shape": "[2 3]", "type": "FLOAT", "index": 0}


def test_synthetic_data_and_floating_point_checks():
    m = Model()
    y = m.onnx.exp([m.input(np.float32([200]))])
    assert run(m.session([y], syntheticDataMode=popart.SyntheticDataMode.Zeros), {})[y] == 1
    with pytest.raises(popart.poplar_runtime_error):
        m.run([y], enableFloatingPointChecks=True)


def test_patterns_and_loggers(caplog):
    patterns = popart.Patterns(popart.PatternsLevel.Minimal)
    assert (
        patterns.MatMulOp
        and not patterns.InPlace
        and not popart.Patterns().isPatternEnabled("LSTMOp")
    )
    patterns.SoftMaxGradDirect = True
    assert patterns.isPatternEnabled("SoftmaxGradDirect")
    with pytest.raises(Refused, match="PreUniRepl"):
        popart.Patterns(["PreUniRep"])
    logger = popart.getLogger("test")
    logger.setLevel("ERROR")
    logger.warn("quiet")
    logger.error("loud")
    assert caplog.messages == ["loud"]
