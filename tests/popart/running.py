"""Builds and runs small PopART models for the tests."""

import numpy as np

from ipusim import popart

GRADIENT = popart.reservedGradientPrefix()
SUM = popart.ReductionType.Sum


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def device(ipus=1):
    manager = popart.DeviceManager()
    return (
        manager.createCpuDevice() if ipus == 1 else manager.createIpuModelDevice({"numIPUs": ipus})
    )


def options(**fields):
    chosen = popart.SessionOptions()
    for name, value in fields.items():
        setattr(chosen, name, value)
    return chosen


class Model:
    """A builder, with the arrays for its inputs."""

    def __init__(self, opset=11):
        self.builder = popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})
        self.onnx, self.graphcore = self.builder.aiOnnx, self.builder.aiGraphcore
        self.inputs = {}

    def input(self, array, name=""):
        id = self.builder.addInputTensor(popart.TensorInfo(array), name)
        self.inputs[id] = array
        return id

    def weight(self, array, name=""):
        return self.builder.addInitializedInputTensor(array, name)

    def session(self, anchors, loss=None, optimizer=None, steps=1, ipus=1, patterns=None, **fields):
        """Ready to run. With a loss, it trains."""
        setting = {
            "deviceInfo": device(ipus),
            "patterns": patterns,
            "userOptions": options(**fields),
        }
        proto, flow = self.builder.getModelProto(), popart.DataFlow(steps, anchors)
        if loss:
            optimizer = optimizer or popart.ConstSGD(0.1)
            session = popart.TrainingSession(proto, flow, loss, optimizer, **setting)
        else:
            session = popart.InferenceSession(proto, flow, **setting)
        session.prepareDevice()
        session.weightsFromHost()
        return session

    def run(self, anchors, loss=None, **setting):
        return run(self.session(anchors, loss, **setting), self.inputs)

    def weighted_sum(self, outputs):
        """A loss that gives each element of the outputs another gradient, and those gradients."""
        weights = [normal(*self.builder.getTensorShape(y), seed=7) for y in outputs]
        products = [
            self.onnx.mul([y, self.onnx.constant(w)]) for y, w in zip(outputs, weights, strict=True)
        ]
        return self.onnx.sum([self.graphcore.identityloss([p], SUM) for p in products]), weights


def run(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def weights_of(session, *ids):
    session.weightsToHost()
    infos = {id: session.getInfo(id) for id in ids}
    arrays = {id: np.empty(info.shape(), info.data_type_lcase()) for id, info in infos.items()}
    session.readWeights(popart.PyWeightsIO(arrays))
    return [arrays[id] for id in ids]


def assert_same(actual, expected, name="", tolerance=2e-5):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)
