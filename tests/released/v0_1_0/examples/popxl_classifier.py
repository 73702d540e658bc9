"""Trains a two-layer classifier with PopXL. One run takes several steps on the device."""

import numpy as np

from ipusim import popxl
from ipusim.popxl import ops

FEATURES, HIDDEN, CLASSES = 8, 32, 4
BATCH, STEPS_PER_RUN, LEARNING_RATE = 32, 20, 0.3
rng = np.random.default_rng(0)
CENTRES = 1.5 * rng.standard_normal((CLASSES, FEATURES))


def samples(*shape):
    labels = rng.integers(CLASSES, size=shape)
    return CENTRES[labels] + rng.standard_normal((*shape, FEATURES)), labels


class Classifier(popxl.Module):
    def build(self, x):
        self.weights = []
        return self.dense(ops.gelu(self.dense(x, HIDDEN)), CLASSES)

    def dense(self, x, width):
        kernel = popxl.graph_input((x.shape[-1], width), x.dtype, "kernel")
        bias = popxl.graph_input((width,), x.dtype, "bias")
        self.weights += [kernel, bias]
        return x @ kernel + bias


ir = popxl.Ir()
ir.num_host_transfers = STEPS_PER_RUN
with ir.main_graph:
    inputs = popxl.h2d_stream((BATCH, FEATURES), popxl.float32, "inputs")
    labels = popxl.h2d_stream((BATCH,), popxl.int32, "labels")
    losses = popxl.d2h_stream((), popxl.float32, "losses")

    model = Classifier()
    forward = ir.create_graph(model, inputs.spec)
    backward = popxl.transforms.autodiff(forward, grads_required=model.weights)

    @popxl.in_sequence()
    def step(weights: list[popxl.TensorByRef]):
        call = ops.call_with_info(forward, ops.host_load(inputs), weights)
        probabilities = ops.softmax(call.outputs[0], axis=-1)
        loss, slope = ops.nll_loss_with_softmax_grad(probabilities, ops.host_load(labels))
        gradients = ops.call(backward.graph, slope, inputs_dict=backward.inputs_dict(call))
        for weight, gradient in zip(weights, gradients, strict=True):
            ops.scaled_add_(weight, gradient, b=-LEARNING_RATE)
        ops.host_store(losses, loss)

    variables = [popxl.variable(rng.normal(0, 0.1, w.shape), name=w.name) for w in model.weights]
    ops.repeat(ir.create_graph(step, variables), STEPS_PER_RUN, variables)

with popxl.Session(ir, "ipu_model") as session:
    for run in range(4):
        x, y = samples(STEPS_PER_RUN, BATCH)
        mean_loss = session.run({inputs: x, labels: y})[losses].mean()
        print(f"run {run}: loss {mean_loss:.3f}")

print(f"modelled: {session.report().cycles:,} cycles a run")
