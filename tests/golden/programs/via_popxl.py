"""Programs of PopXL."""

import numpy as np

from ipusim import popxl
from ipusim.popxl import ops
from tests.golden.case import Result, indices, wave


def ran(ir, inputs, outputs, variables):
    """Two runs, so that the second reads the state that the first has left."""
    with popxl.Session(ir, "ipu_model") as session:
        session.run(inputs)
        results = session.run(inputs)
    values = {name: results[stream] for name, stream in outputs.items()}
    values |= {name: session.get_tensor_data(variable) for name, variable in variables.items()}
    return Result(session.report(), session.inspect().text(), values)


def popxl_training():
    def loss_fn(x, w, labels):
        return ops.nll_loss(ops.softmax(x @ w, axis=-1), labels)

    ir = popxl.Ir()
    ir.num_host_transfers = 2
    with ir.main_graph:
        x = popxl.h2d_stream((4, 8), popxl.float32, "x")
        labels = popxl.h2d_stream((4,), popxl.int32, "labels")
        losses = popxl.d2h_stream((), popxl.float32, "losses")
        w = popxl.variable(wave(8, 3), name="w")
        forward = ir.create_graph(loss_fn, x.spec, w, labels.spec)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:2])

        @popxl.in_sequence()
        def step(w: popxl.TensorByRef):
            call = ops.call_with_info(forward, ops.host_load(x), w, ops.host_load(labels))
            (gradient,) = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(call))
            ops.scaled_add_(w, gradient, b=-0.1)
            ops.host_store(losses, call.outputs[0])

        ops.repeat(ir.create_graph(step, w), 2, w)
    inputs = {x: wave(2, 4, 8), labels: indices(2, 4, below=3)}
    return ran(ir, inputs, {"losses": losses}, {"w": w})


def popxl_sharded_remote_variable():
    ir = popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        x = popxl.h2d_stream((8,), popxl.float32, "x")
        y = popxl.d2h_stream((8,), popxl.float32, "y")
        buffer = popxl.remote_buffer((4,), popxl.float32, 1)
        w = popxl.remote_replica_sharded_variable(wave(8), buffer, 0, name="w")
        shard = ops.remote_load(buffer, 0)
        gradient = ops.collectives.replicated_reduce_scatter(ops.host_load(x), "mean", None, True)
        ops.var_updates.accumulate_moving_average_(shard, gradient, 0.9)
        ops.remote_store(buffer, 0, shard)
        ops.host_store(y, ops.collectives.replicated_all_gather(shard))
    return ran(ir, {x: wave(2, 8, phase=1)}, {"y": y}, {"w": w})


def popxl_ipus_io_tiles_and_conditional():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x = popxl.h2d_stream((1, 2, 4, 4), popxl.float32, "x")
        y = popxl.d2h_stream((1, 2, 2, 2), popxl.float32, "y")
        kernel = popxl.variable(wave(2, 2, 3, 3), name="kernel")
        with popxl.io_tiles():
            image = ops.host_load(x)
        features = ops.conv(ops.io_tile_copy(image), kernel).copy_to_ipu(1)
        with popxl.ipu(1):
            runs = popxl.variable(np.zeros(2, np.float32), name="runs")
            branches = [ir.create_graph(op, features) for op in (ops.gelu, ops.tanh)]
            is_later = ops.cast(runs[0], popxl.bool)
            (result,) = ops.conditional(
                is_later, *branches, then_inputs=[features], else_inputs=[features]
            )
            ops.add_(runs, popxl.constant(1.0))
            ops.host_store(y, result)
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    return ran(ir, {x: wave(1, 2, 4, 4)}, {"y": y}, {"runs": runs})


PROGRAMS = [popxl_training, popxl_sharded_remote_variable, popxl_ipus_io_tiles_and_conditional]
