"""The spiral classifier on four IPUs: two replicas of a pipeline, with sharded optimizer state."""

import itertools

import numpy as np

from ipusim import popart

BATCH, ACCUMULATION, REPLICAS, STEPS = 8, 4, 2, 50
WIDTHS = (2, 32, 32, 2)


def spirals(random, count):
    labels = random.integers(0, 2, count, np.int32)
    radius = random.uniform(0.2, 1, count)
    angle = 5 * radius + np.pi * labels
    return np.float32(2 * radius * [np.cos(angle), np.sin(angle)]).T.copy(), labels


def main():
    random = np.random.default_rng(0)
    builder = popart.Builder()
    points = x = builder.addInputTensor(popart.TensorInfo("FLOAT", [BATCH, 2]), "points")
    labels = builder.addInputTensor(popart.TensorInfo("INT32", [BATCH]), "labels")
    for layer, (rows, columns) in enumerate(itertools.pairwise(WIDTHS)):
        weight = builder.addInitializedInputTensor(
            np.float32(random.normal(0, rows**-0.5, (rows, columns)))
        )
        bias = builder.addInitializedInputTensor(np.zeros(columns, np.float32))
        with builder.virtualGraph(layer // 2), builder.pipelineStage(layer // 2):
            logits = builder.aiOnnx.gemm([x, weight, bias])
            x = builder.aiOnnx.relu([logits])
    with builder.virtualGraph(1), builder.pipelineStage(1):
        loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), labels])

    options = popart.SessionOptions()
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, REPLICAS
    options.enableGradientAccumulation, options.accumulationFactor = True, ACCUMULATION
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    options.virtualGraphMode, options.enablePipelining = popart.VirtualGraphMode.Manual, True
    state = options.optimizerStateTensorLocationSettings
    state.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    state.minElementsForReplicatedTensorSharding = 2

    session = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(STEPS, [logits, loss]),
        loss=loss,
        optimizer=popart.Adam({"defaultLearningRate": (0.01, True)}),
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(2 * REPLICAS),
        userOptions=options,
    )
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    for epoch in range(5):
        data, truth = spirals(random, STEPS * ACCUMULATION * REPLICAS * BATCH)
        session.run(popart.PyStepIO({points: data, labels: truth}, anchors))
        accuracy = (anchors[logits].argmax(-1).ravel() == truth).mean()
        print(f"epoch {epoch}: loss {anchors[loss].mean():.3f}, accuracy {accuracy:.1%}")
    print(session.report())
    return accuracy


if __name__ == "__main__":
    main()
