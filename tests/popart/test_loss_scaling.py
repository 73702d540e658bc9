"""Automatic loss scaling, with its choice of gradients to watch."""

import numpy as np
import pytest

from ipusim import popart
from ipusim.ir.errors import IpusimWarning
from tests.popart.running import SUM, Model, assert_same, device, options, run, weights_of

Method = popart.GradientTensorTrackingMethod
Settings = popart.AutomaticLossScalingSettings
FINAL = "finalLossScale"


def chain():
    """Under a scale of s, the gradient of w is s and that of the product is s / 64."""
    m = Model()
    x, w = m.input(np.float16([[64]]), "x"), m.weight(np.float16([[1]]), "w")
    y = m.onnx.matmul([x, w])
    return m, m.graphcore.identityloss([m.graphcore.scale([y], 1 / 64)], SUM), y


def sgd(scale):
    return popart.SGD({"lossScaling": (scale, False), "defaultLearningRate": (2**-6, True)})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [2048, 4096, 8192, 4096]),
        ({"updatePeriod": 2}, [2048, 4096, 4096, 8192]),
        (
            {
                "toTrackTensors": ["MatMul:0"],
                "gradientTensorTrackingMethod": Method.GradientsOfUserSpecifiedTensors,
            },
            [2048, 4096, 8192, 16384],
        ),
        (
            {
                "thresholdUpperCountProportion": 0.6,
                "gradientTensorTrackingMethod": Method.AllNonViewChangingGradientTensors,
            },
            [2048, 4096, 8192, 16384],
        ),
    ],
)
def test_the_scale_follows_the_watched_gradients(fields, expected):
    m, loss, _ = chain()
    settings = Settings(True, **fields)
    session = m.session([FINAL], loss, sgd(2048), 4, automaticLossScalingSettings=settings)
    assert run(session, {"x": np.full(4, 64)})[FINAL].tolist() == expected
    assert weights_of(session, "w")[0] == 1 - 4 / 64


def test_the_factor_outlives_a_new_optimizer_and_a_save(tmp_path):
    m, loss, _ = chain()
    fields = {"automaticLossScalingSettings": Settings(True, updatePeriod=2)}
    session = m.session([FINAL], loss, sgd(4), **fields)
    run(session, m.inputs)
    session.modelToHost(path := tmp_path / "model.onnx")
    resumed = popart.TrainingSession(
        path, session.dataFlow, loss, sgd(4), device(), userOptions=options(**fields)
    )
    fields["automaticLossScalingSettings"].enabled = False  # too late for either
    resumed.prepareDevice()
    resumed.weightsFromHost()
    for each in (session, resumed):
        each.updateOptimizerFromHost(sgd(3))
        assert [run(each, m.inputs)[FINAL] for _ in range(3)] == [6, 6, 12]


def test_an_overflow_skips_the_step_and_the_bins_grow_within_one():
    m, loss, _ = chain()
    bins = "Accum___autoLossScaleStats"
    session = m.session(
        [FINAL, bins],
        loss,
        sgd(8),
        2,
        automaticLossScalingSettings=Settings(True),
        enableGradientAccumulation=True,
        accumulationFactor=2,
    )
    results = run(session, {"x": np.float16([64, np.inf, 64, 64])})
    assert results[FINAL].tolist() == [[8, 8], [4, 4]]
    assert results[bins].tolist() == [[[1, 0], [1, 1]], [[1, 0], [2, 0]]]
    assert weights_of(session, "w")[0] == 1 - 2 / 64


@pytest.mark.parametrize(
    ("fields", "problem"),
    [({"toTrackTensors": []}, "is empty"), ({"toTrackTensors": ["w"]}, "go together")],
)
def test_settings_that_popart_refuses_warn(fields, problem):
    m, loss, _ = chain()
    given = options(automaticLossScalingSettings=Settings(True, **fields))
    with pytest.warns(IpusimWarning, match=problem):
        popart.TrainingSession(
            m.builder.getModelProto(), popart.DataFlow(), loss, sgd(2), device(), userOptions=given
        )


def test_an_optimizers_scalars_can_be_anchored():
    m, loss, _ = chain()
    values = {"LearningRate": 0.5, "Momentum": 0.25, "VelocityScaling": 4, "Dampening": 0.5}
    optimizer = popart.SGD({f"default{key}": (value, False) for key, value in values.items()})
    optimizer.insertSpecific("w", {"weightDecay": (3, False)})
    expected = {
        popart.reservedDefaultScaledLearningRate1Prefix() + "FLOAT": np.float32(0.125),
        popart.reservedDefaultScaledMomentum1Prefix() + "FLOAT16": np.float16(0.25),
        popart.reservedSpecificScaledWeightDecay1Prefix() + "w": np.float32(6),
        popart.reservedFinalReducedGradPrefix() + "w": np.float16([[1]]),
    }
    for id, value in m.run(list(expected), loss, optimizer=optimizer).items():
        assert_same(value, expected[id], id)
