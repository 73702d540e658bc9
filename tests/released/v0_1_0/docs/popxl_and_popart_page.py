import numpy as np
from ipusim import popxl
from ipusim.popxl import ops

ir = popxl.Ir()
with ir.main_graph, popxl.in_sequence():
    inputs = popxl.h2d_stream((2,), popxl.float32)
    w = popxl.variable([1.0, 1.0], name="w")

    graph = ir.create_graph(lambda x, w: ops.sum(x * w), inputs.spec, w)
    backward = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])

    call = ops.call_with_info(graph, ops.host_load(inputs), w)
    (gradient,) = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(call))
    ops.scaled_add_(w, gradient, b=-0.5)

with popxl.Session(ir, "ipu_model") as session:
    session.run({inputs: np.array([2.0, 4.0])})

assert session.get_tensor_data(w).tolist() == [0.0, -1.0]
assert session.report().fits


from ipusim import popart

builder = popart.Builder()
x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2]))
w = builder.addInitializedInputTensor(np.ones(2, np.float32))
loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([x, w])], popart.ReductionType.Sum)
gradient = popart.reservedGradientPrefix() + w

session = popart.TrainingSession(
    builder.getModelProto(),
    popart.DataFlow(1, [loss, gradient]),
    loss,
    popart.ConstSGD(0.5),
    popart.DeviceManager().acquireAvailableDevice(1),
)
session.prepareDevice()
session.weightsFromHost()
anchors = session.initAnchorArrays()
session.run(popart.PyStepIO({x: np.array([2, 4], np.float32)}, anchors))

assert anchors[gradient].tolist() == [2.0, 4.0]
assert session.report().fits
