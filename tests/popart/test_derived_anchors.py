"""Anchors of the tensors that PopART derives for its optimizers and pipelines."""

import numpy as np
import pytest

from ipusim import popart
from tests.popart.running import SUM, Model, assert_same, normal


def test_what_sgd_computes_on_the_way():
    m, data = Model(), normal(2, 3)
    x, w = m.input(data[0]), m.weight(normal(3))
    loss = m.graphcore.identityloss([m.onnx.mul([x, w])], SUM)
    values = {"defaultMomentum": 0.5, "defaultDampening": 0.25, "defaultVelocityScaling": 2}
    optimizer = popart.SGD({key: (v, True) for key, v in (values | {"lossScaling": 4}).items()})
    optimizer.insertSpecific(w, {"learningRate": (0.4, False)})
    velocity = popart.reservedAcclToUpdatePrefix() + w
    scale = popart.reservedLossScalingPrefix() + "FLOAT16"
    default = popart.reservedDefaultScaledLearningRate0Prefix() + "FLOAT"
    specific = popart.reservedSpecificScaledLearningRate0Prefix() + w
    m.inputs[x] = data
    got = m.run([velocity, scale, default, specific], loss, optimizer=optimizer, steps=2)
    assert_same(got[velocity], 1.5 * np.stack([data[0], 0.5 * data[0] + data[1]]))
    assert_same(got[scale], np.full(2, 4, np.float16))
    assert_same(got[default], np.full(2, 0.1 * 0.75 / 4, np.float32))
    assert_same(got[specific], np.full(2, 0.4 * 0.75 / 4, np.float32))


def test_a_pipeline_restores_what_it_stashed():
    m, data, weight = Model(), normal(4, 3), normal(3)
    x, w = m.input(data[0]), m.weight(weight)
    with m.builder.virtualGraph(0):
        y = m.onnx.tanh([m.onnx.mul([x, w])])
    with m.builder.virtualGraph(1):
        loss = m.graphcore.l1loss([y], 1.0)
    m.inputs[x] = data
    restored = [popart.reservedRestoredPrefix() + id for id in (x, y)]
    setting = {
        "ipus": 2,
        "virtualGraphMode": popart.VirtualGraphMode.Manual,
        "enableGradientAccumulation": True,
        "accumulationFactor": 4,
    }
    got = m.run(restored, loss, enablePipelining=True, **setting)
    assert_same(got[restored[0]], data)
    assert_same(got[restored[1]], np.tanh(data * weight))
    with pytest.raises(popart.popart_exception, match="not in Ir Tensors"):
        m.session(restored, loss, **setting)
