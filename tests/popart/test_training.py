"""Optimizers against their equations, and transforms against the plain program."""

import functools
import json
import runpy
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from ipusim import popart
from ipusim.ir.errors import IpusimWarning
from tests.popart.running import GRADIENT, SUM, Model, assert_same, device, normal, run, weights_of

Refused = popart.popart_exception
W, DATA = normal(3), normal(3, 3)
RATE = {
    "defaultLearningRate": (0.05, False),
    "defaultWeightDecay": (0.1, True),
    "lossScaling": (8, True),
}


def two_weights():
    """The gradient of each weight is the input."""
    m = Model()
    total = m.onnx.add([m.weight(W, "a"), m.weight(W, "b")])
    m.weight(W, "idle")
    m.inputs[m.builder.addInputTensor("FLOAT", [3], "x")] = DATA
    return m, m.graphcore.identityloss([m.onnx.mul([total, "x"])], SUM)


def sgd(w, g, s, t, nesterov=False, dampening=0.0):
    d = g + 0.1 * w
    s[0] = 0.9 * s[0] + (1 - dampening) * d
    return d + 0.9 * s[0] if nesterov else s[0]


def adam(w, g, s, t, mode="Adam"):
    s[0] = 0.9 * s[0] + 0.1 * g
    s[1] = np.maximum(0.999 * s[1], abs(g)) if mode == "AdaMax" else 0.999 * s[1] + 0.001 * g**2
    first, second = s[:2] if "NoBias" in mode else (s[0] / (1 - 0.9**t), s[1] / (1 - 0.999**t))
    x = first / ((s[1] if mode == "AdaMax" else np.sqrt(second)) + 1e-6) + 0.1 * w
    return x * np.linalg.norm(w) / np.linalg.norm(x) if "Lamb" in mode else x


def adaptive(w, g, s, t, mode):
    g = g + 0.1 * w
    s[0] = s[0] + g**2 if mode == "AdaGrad" else 0.99 * s[0] + 0.01 * g**2
    if mode == "AdaDelta":
        x = g * np.sqrt(s[1] + 1e-6) / np.sqrt(s[0] + 1e-6)
        s[1] = 0.99 * s[1] + 0.01 * x**2
        return x
    s[1] = 0.99 * s[1] + 0.01 * g * (mode == "CenteredRMSProp")
    return g / (np.sqrt(s[0] - s[1] ** 2) + 1e-6)


MOMENTUM = RATE | {"defaultMomentum": (0.9, True)}
L2 = popart.WeightDecayMode.L2Regularization
OPTIMIZERS = {
    "const": (popart.ConstSGD(0.05, 0.1, 8), lambda w, g, *_: g + 0.1 * w),
    "clipped": (
        popart.SGD(RATE, [popart.ClipNormSettings.clipAllWeights(0.5)]),
        lambda w, g, *_: g * 0.5 / max(np.linalg.norm([g, g]), 0.5) + 0.1 * w,
    ),
    "combined": (
        popart.SGD(
            MOMENTUM | {"defaultDampening": (0.2, True), "defaultVelocityScaling": (4, True)}
        ),
        functools.partial(sgd, dampening=0.2),
    ),
    "nesterov": (
        popart.SGD(
            MOMENTUM | {"nesterov": (True, True)}, [], popart.SGDAccumulatorAndMomentum.Separate
        ),
        functools.partial(sgd, nesterov=True),
    ),
    **{
        m.name: (popart.Adam(RATE, m), functools.partial(adam, mode=m.name))
        for m in popart.AdamMode
    },
    **{
        m.name: (popart.Adaptive(RATE, m, L2), functools.partial(adaptive, mode=m.name))
        for m in popart.AdaptiveMode
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_equations(name):
    optimizer, direction = OPTIMIZERS[name]
    m, loss = two_weights()
    session = m.session([GRADIENT + "a", "a"], loss, optimizer, steps=3)
    results = run(session, m.inputs)
    w, state, history = W.astype(float), [0, 0], []
    for step, gradient in enumerate(DATA, 1):
        history.append(w := w - 0.05 * direction(w, gradient, state, step))
    assert_same(results[GRADIENT + "a"], 8 * DATA)
    assert_same(results["a"], np.float32(history))
    for found, expected in zip(weights_of(session, "b", "idle"), [w, W], strict=True):
        assert_same(found, np.float32(expected))


def test_replacing_the_optimizer():
    def optimizer(rate, own, scale, decay=0.0):
        made = popart.SGD(
            {
                "defaultLearningRate": (rate, False),
                "lossScaling": (scale, False),
                "defaultWeightDecay": (decay, True),
            }
        )
        made.insertSpecific("b", {"learningRate": (own, False)})
        return made

    m, loss = two_weights()
    session = m.session([GRADIENT + "a"], loss, optimizer(1, 2, 1))
    run(session, {"x": DATA[0]})
    session.updateOptimizerFromHost(optimizer(3, 0, 4))
    assert_same(run(session, {"x": DATA[1]})[GRADIENT + "a"], 4 * DATA[1])
    a, b = weights_of(session, "a", "b")
    assert_same(a, W - DATA[0] - 3 * DATA[1])
    assert_same(b, W - 2 * DATA[0])
    for other in (optimizer(1, 2, 1, decay=0.1), popart.Adam({})):
        with pytest.raises(Refused, match="replace"):
            session.updateOptimizerFromHost(other)


@pytest.mark.parametrize(
    "values",
    [
        {"defaultLearningRate": 0.1},
        {"learningRate": (0.1, True)},
        {"defaultLearningRate": (0, True)},
        {"defaultWeightDecay": (-1, True)},
        {"defaultVelocityScaling": (0, True)},
        MOMENTUM | {"nesterov": (1, True), "defaultDampening": (0.1, True)},
    ],
)
def test_bad_hyper_parameters(values):
    with pytest.raises(Refused):
        popart.SGD(values)


def test_a_saved_model_resumes_training(tmp_path):
    m, loss = two_weights()
    session = m.session([], loss, popart.Adam(RATE))
    run(session, {"x": DATA[0]})
    session.modelToHost(path := str(tmp_path / "model.onnx"))
    saved = {each.name for each in onnx.load(path).graph.initializer}
    assert {"a", "Accl1___a", "Accl2___b", "Step___a"} <= saved and "Accl1___idle" not in saved
    resumed = popart.TrainingSession(
        path, popart.DataFlow(1, []), loss, popart.Adam(RATE), device()
    )
    resumed.prepareDevice()
    resumed.weightsFromHost()
    for each in (session, resumed):
        run(each, {"x": DATA[1]})
    assert_same(*weights_of(resumed, "a"), *weights_of(session, "a"))


def test_automatic_loss_scaling_grows_the_scale():
    m, loss = two_weights()
    automatic = popart.AutomaticLossScalingSettings(enabled=True)
    with pytest.warns(IpusimWarning, match="PopART refuses"):
        session = m.session([GRADIENT + "a"], loss, steps=3, automaticLossScalingSettings=automatic)
    assert_same(run(session, m.inputs)[GRADIENT + "a"], DATA * np.float32([[1], [2], [4]]))
    assert_same(*weights_of(session, "a"), W - 0.1 * DATA.sum(0))


def train(mark=None, ipus=1, **fields):
    """Eight micro-batches of two layers. Gives the weights, and the IR as text."""
    m = Model()
    b, x = m.builder, m.builder.addInputTensor("FLOAT", [4, 8], "x")
    for layer in range(2):
        product = m.onnx.matmul([x, m.weight(normal(8, 8, seed=layer) / 3, f"w{layer}")])
        outputs = [product, x := m.onnx.tanh([product])]
        outputs += [loss := m.graphcore.l1loss([x], 1.0)] if layer else []
        for y in outputs if mark else ():
            mark(b, y, layer)
    factor = 8 // fields.get("replicatedGraphCount", 1)
    optimizer = popart.SGD(MOMENTUM)
    session = m.session(
        [],
        loss,
        optimizer,
        ipus=ipus,
        enableGradientAccumulation=True,
        accumulationFactor=factor,
        **fields,
    )
    for _ in range(2):
        run(session, {"x": normal(8, 4, 8)})
    assert session.report().cycles > 0 and json.loads(session._serializeIr())["maingraph"]
    return weights_of(session, "w0", "w1", "Accl___w0"), session.ir()


plain = functools.cache(train)
MANUAL = {"virtualGraphMode": popart.VirtualGraphMode.Manual, "ipus": 2}
OFF_CHIP = popart.TensorLocationSettings(popart.TensorLocation(popart.TensorStorage.OffChip))
SHARDED = popart.TensorLocationSettings(popart.TensorLocation(popart.ReplicatedTensorSharding.On))


def on_ipus(b, y, layer):
    b.virtualGraph(y, layer)


def in_stages(b, y, layer):
    b.virtualGraph(y, layer)
    b.pipelineStage(y, layer)


def in_phases(b, y, layer):
    b.virtualGraph(y, layer)
    b.executionPhase(y, 2 * layer)


def serialized(b, y, layer):
    if y.startswith("MatMul"):
        b.setSerializeMatMul({y}, "output_channels", 2)


TRANSFORMS = {
    "virtual graphs": {"mark": on_ipus, **MANUAL},
    "pipeline": {"mark": in_stages, "enablePipelining": True, **MANUAL},
    "automatic pipeline": {
        "virtualGraphMode": popart.VirtualGraphMode.Auto,
        "ipus": 2,
        "enablePipelining": True,
    },
    "phases": {
        "mark": in_phases,
        "ipus": 2,
        "virtualGraphMode": popart.VirtualGraphMode.ExecutionPhases,
        "executionPhaseSettings": popart.ExecutionPhaseSettings(3),
    },
    "recomputation": {"autoRecomputation": popart.RecomputationType.RecomputeAll},
    "recomputation marks": {"mark": lambda b, y, _: b.recomputeOutputInBackwardPass(y)},
    "serialized matmuls": {"mark": serialized},
    "serialized batch": {"batchSerializationSettings": popart.BatchSerializationSettings(2)},
    "off chip": {
        "weightTensorLocationSettings": OFF_CHIP,
        "optimizerStateTensorLocationSettings": OFF_CHIP,
    },
    "sharded state": {
        "ipus": 2,
        "enableReplicatedGraphs": True,
        "replicatedGraphCount": 2,
        "optimizerStateTensorLocationSettings": SHARDED,
    },
    "sharded weights": {
        "ipus": 2,
        "enableReplicatedGraphs": True,
        "replicatedGraphCount": 2,
        "weightTensorLocationSettings": SHARDED,
    },
    "merged updates": {"mergeVarUpdate": popart.MergeVarUpdateType.All},
    "no patterns": {
        "patterns": popart.Patterns(popart.PatternsLevel.NoPatterns).enableRuntimeAsserts(False)
    },
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_option_changes_the_graph_and_not_the_values(name):
    (expected, before), (found, after) = plain(), train(**TRANSFORMS[name])
    assert after != before
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def test_a_pipeline_without_accumulation_takes_turns():
    m = Model()
    with m.builder.virtualGraph(0):
        y = m.onnx.mul([m.builder.addInputTensor("FLOAT", [3], "x"), m.weight(W, "w")])
    with m.builder.virtualGraph(1):
        loss = m.graphcore.identityloss([y], SUM)
    with pytest.raises(Refused, match="depth"):
        m.session([], loss, enablePipelining=True, **MANUAL)
    with pytest.warns(IpusimWarning, match="take turns"):
        session = m.session([], loss, steps=3, enablePipelining=True, **MANUAL)
    run(session, {"x": DATA})
    assert_same(*weights_of(session, "w"), W - 0.1 * DATA.sum(0))
    with pytest.warns(IpusimWarning, match="nothing is float16"):
        inference = m.session(
            [loss], steps=3, enablePipelining=True, enableStochasticRounding=True, **MANUAL
        )
    assert_same(run(inference, {"x": DATA})[loss], DATA @ W)


def test_placement_is_all_or_none():
    with pytest.raises(Refused, match="Only some ops"):
        train(lambda b, y, layer: layer and b.virtualGraph(y, 1), **MANUAL)


def test_marks_are_dropped_while_virtual_graphs_are_off():
    assert "ipu_copy" not in train(on_ipus, ipus=2)[1]


def test_phases_take_the_ipus_in_turn():
    phased = TRANSFORMS["phases"] | {"mark": lambda b, y, layer: b.executionPhase(y, layer)}
    found, text = train(**phased)
    assert "ipu=1" in text
    for pair in zip(found, plain()[0], strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    "options",
    [
        {"aliasZeroCopy": True},
        {"enableExplicitMainLoops": True},
        {"createImplicitPipeliningFwdOnlyProgram": True},
        {"enableDistributedReplicatedGraphs": True, "globalReplicaOffset": -1},
    ],
)
def test_what_popart_refuses_warns_unless_strict(options, monkeypatch):
    with pytest.warns(IpusimWarning) as caught:
        train(**options)
    assert any("PopART refuses it" in str(each.message) for each in caught)
    monkeypatch.setattr("ipusim._graphcore.strictness.is_strict", True)
    with pytest.raises(Refused), warnings.catch_warnings(action="ignore"):
        train(**options)


def test_overlapped_streams():
    m, overlapped = Model(), (popart.TileSet.IO, popart.ExchangeStrategy.OverlapInnerLoop)
    x = m.builder.addInputTensor(popart.TensorInfo(W), popart.InputSettings(*overlapped), "x")
    y = m.onnx.exp([x])
    session = m.session({y: popart.AnchorReturnType("All", *overlapped)}, steps=3, numIOTiles=32)
    assert "overlapped" in session.ir()
    assert_same(run(session, {x: DATA})[y], np.exp(DATA))


@pytest.mark.parametrize(
    "example", ["popart_classifier", pytest.param("popart_pipeline", marks=pytest.mark.slow)]
)
def test_examples(example):
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{example}.py"))
    assert script["main"]() > 0.9
