"""Programs of PopART's builder and sessions."""

import numpy as np

from ipusim import popart
from tests.golden.case import Result, indices, wave


def ran(session, inputs, weights=None):
    """Two runs, so that the second reads the state that the first has left."""
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    for _ in range(2):
        session.run(popart.PyStepIO(inputs, anchors))
    read = {name: np.empty_like(value) for name, value in (weights or {}).items()}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(read))
    return Result(session.report(), session.ir(), {"anchors": anchors, "weights": read})


def training_session(builder, flow, loss, optimizer, options=None, ipus=1):
    return popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=flow,
        loss=loss,
        optimizer=optimizer,
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(ipus),
        userOptions=options or popart.SessionOptions(),
    )


def popart_inference():
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 4]), "x")
    scale = builder.addInitializedInputTensor(wave(4), "scale")
    bias = builder.addInitializedInputTensor(wave(4, phase=1), "bias")
    normal, *_ = builder.aiGraphcore.groupnormalization([x, scale, bias], 2)
    y = builder.aiGraphcore.gelu([normal])
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, 2
    anchors = {normal: popart.AnchorReturnType("Sum"), y: popart.AnchorReturnType("EveryN", 2)}
    session = popart.InferenceSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(4, anchors),
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(2),
        userOptions=options,
    )
    return ran(session, {x: wave(4, 2, 2, 4)})


def popart_training_classifier():
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [4, 8]), "x")
    labels = builder.addInputTensor(popart.TensorInfo("INT32", [4]), "labels")
    w = builder.addInitializedInputTensor(wave(8, 3), "w")
    probabilities = builder.aiOnnx.softmax([builder.aiOnnx.matmul([x, w])])
    loss = builder.aiGraphcore.nllloss([probabilities, labels])
    flow = popart.DataFlow(2, [loss, popart.reservedGradientPrefix() + w])
    optimizer = popart.Adam({"defaultLearningRate": (0.01, False)})
    session = training_session(builder, flow, loss, optimizer)
    return ran(session, {x: wave(2, 4, 8), labels: indices(2, 4, below=3)}, {w: wave(8, 3)})


def popart_training_pipeline():
    builder = popart.Builder()
    y = x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 4]), "x")
    weights = {}
    for stage in range(2):
        value = wave(4, 4, phase=stage)
        w = builder.addInitializedInputTensor(value, f"w{stage}")
        weights[w] = value
        with builder.virtualGraph(stage), builder.pipelineStage(stage):
            y = builder.aiOnnx.sin([builder.aiOnnx.matmul([y, w])])
    with builder.virtualGraph(1), builder.pipelineStage(1):
        loss = builder.aiGraphcore.identityloss([y])
    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, 2
    options.enableGradientAccumulation, options.accumulationFactor = True, 4
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    options.virtualGraphMode, options.enablePipelining = popart.VirtualGraphMode.Manual, True
    location = options.optimizerStateTensorLocationSettings.location
    location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    optimizer = popart.SGD({"defaultLearningRate": (0.1, True), "defaultMomentum": (0.9, True)})
    session = training_session(builder, popart.DataFlow(1, [loss]), loss, optimizer, options, 4)
    return ran(session, {x: wave(4, 2, 2, 4)}, weights)


def popart_training_half_with_loss_scaling():
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT16", [4, 8]), "x")
    value = wave(8, 2, dtype=np.float16)
    w = builder.addInitializedInputTensor(value, "w")
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.matmul([x, w])], 0.5)
    options = popart.SessionOptions()
    options.enableGradientAccumulation, options.accumulationFactor = True, 2
    optimizer = popart.SGD({"defaultLearningRate": (0.1, False), "lossScaling": (64, False)})
    session = training_session(builder, popart.DataFlow(1, [loss]), loss, optimizer, options)
    return ran(session, {x: wave(2, 4, 8, dtype=np.float16)}, {w: value})


def popart_training_dropout():
    # The values would be those of jax.random.
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [4, 8]), "x")
    w = builder.addInitializedInputTensor(wave(8), "w")
    (dropped,) = builder.aiOnnx.dropout([builder.aiOnnx.mul([x, w])], 1, 0.25)
    loss = builder.aiGraphcore.identityloss([dropped])
    session = training_session(builder, popart.DataFlow(1, [loss]), loss, popart.ConstSGD(0.1))
    session.prepareDevice()
    return Result(session.report(), session.ir())


PROGRAMS = [
    popart_inference,
    popart_training_classifier,
    popart_training_pipeline,
    popart_training_half_with_loss_scaling,
    popart_training_dropout,
]
