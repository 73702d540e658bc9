"""Trains a classifier with PopXL on two replicas of two IPUs each.

Each layer is a pipeline stage on its own IPU. In one tick, IPU 0 runs the first layer forwards
on one micro-batch and backwards on an earlier one, while IPU 1 does both for the one between.
Each replica keeps half of Adam's state.
"""

import numpy as np

from ipusim import popxl
from ipusim.popxl import ops
from ipusim.popxl.ops import collectives, var_updates

FEATURES, HIDDEN, CLASSES = 8, 32, 4
REPLICAS, MICRO_BATCHES, MICRO_BATCH, LEARNING_RATE = 2, 6, 8, 0.02
rng = np.random.default_rng(0)
CENTRES = 1.5 * rng.standard_normal((CLASSES, FEATURES))


def samples(*shape):
    labels = rng.integers(CLASSES, size=shape)
    return CENTRES[labels] + rng.standard_normal((*shape, FEATURES)), labels


def first_stage(x, w):
    return ops.gelu(x @ w)


def last_stage(hidden, w, labels):
    return ops.nll_loss(ops.softmax(hidden @ w, axis=-1), labels)


def forward_and_backward(info, seed, *operands):
    call = ops.call_with_info(info.forward_graph, *operands)
    return call.outputs[0], *ops.call(info.graph, seed, inputs_dict=info.inputs_dict(call))


def tick(in_flight, weights: list[popxl.TensorByRef], sums: list[popxl.TensorByRef], busy):
    """`busy` says which of the three parts has a micro-batch, as the pipeline fills and drains."""
    newer, older, hidden, slope = in_flight  # two stashed inputs, and what crosses the link
    x, sent, returned = newer, hidden, slope
    with popxl.ipu(0):
        if busy[0]:
            x = ops.host_load(inputs)
            sent = ops.call(first.forward_graph, x, weights[0])[0]
        if busy[2]:  # recomputes the activations from the stashed input
            _, gradient = forward_and_backward(first, slope, older, weights[0])
            var_updates.accumulate_(sums[0], gradient)
    with popxl.ipu(1):
        if busy[1]:
            operands = hidden, weights[1], ops.host_load(labels)
            loss, returned, gradient = forward_and_backward(last, 1 / MICRO_BATCHES, *operands)
            var_updates.accumulate_(sums[1], gradient)
            ops.host_store(losses, loss)
    sent = sent.copy_to_ipu(1) if busy[0] else sent
    returned = returned.copy_to_ipu(0) if busy[1] else returned
    return x, newer, sent, returned


def adam_step(weight, gradient):
    shard = collectives.replicated_reduce_scatter(gradient, "mean", None, True)
    _, mean = popxl.replica_sharded_variable(np.zeros(weight.shape), name="mean")
    _, square = popxl.replica_sharded_variable(np.zeros(weight.shape), name="square")
    var_updates.accumulate_moving_average_(mean, shard, 0.9)
    var_updates.accumulate_moving_average_square_(square, shard, 0.999)
    time = popxl.variable(0.0, name="time")
    direction = var_updates.adam_updater(mean, square, time_step=time, beta1=0.9, beta2=0.999)
    ops.scaled_add_(weight, collectives.replicated_all_gather(direction), b=-LEARNING_RATE)


def zeros(shape, ipu):
    with popxl.ipu(ipu):
        return ops.init(shape, popxl.float32)


ir = popxl.Ir(replication=REPLICAS)
ir.num_host_transfers = MICRO_BATCHES
with ir.main_graph:
    inputs = popxl.h2d_stream((MICRO_BATCH, FEATURES), popxl.float32, "inputs")
    labels = popxl.h2d_stream((MICRO_BATCH,), popxl.int32, "labels")
    losses = popxl.d2h_stream((), popxl.float32, "losses")
    shapes = [(FEATURES, HIDDEN), (HIDDEN, CLASSES)]
    weights = [popxl.variable(rng.normal(0, 0.1, shape), name="w") for shape in shapes]

    graph = ir.create_graph(first_stage, inputs.spec, weights[0])
    first = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
    with popxl.ipu(1):
        graph = ir.create_graph(last_stage, graph.outputs[0].spec, weights[1], labels.spec)
    last = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:2])

    with popxl.in_sequence():
        sums = [zeros(shape, ipu) for ipu, shape in enumerate(shapes)]
        link = (MICRO_BATCH, HIDDEN)
        in_flight = [zeros(inputs.shape, 0), zeros(inputs.shape, 0), zeros(link, 1), zeros(link, 0)]
        for busy, ticks in [
            ((True, False, False), 1),
            ((True, True, False), 1),
            ((True, True, True), MICRO_BATCHES - 2),
            ((False, True, True), 1),
            ((False, False, True), 1),
        ]:
            graph = ir.create_graph(tick, in_flight, weights, sums, busy)
            in_flight = ops.repeat(graph, ticks, in_flight, weights, sums)
        for ipu, (weight, gradient) in enumerate(zip(weights, sums, strict=True)):
            with popxl.ipu(ipu):
                adam_step(weight, gradient)

with popxl.Session(ir, "ipu_model") as session:
    for step in range(31):
        x, y = samples(MICRO_BATCHES, REPLICAS, MICRO_BATCH)
        mean_loss = session.run({inputs: x, labels: y})[losses].mean()
        if step % 10 == 0:
            print(f"step {step}: loss {mean_loss:.3f}")

print(f"modelled: {session.report().cycles:,} cycles a step on {session.device.numIpus} IPUs")
