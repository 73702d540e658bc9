"""Programs of `ipusim.ir.Builder`."""

import numpy as np

import ipusim
from ipusim.ir import Builder, ShardingPlan, Split, shard
from tests.golden.case import Result, wave


def ran(builder, inputs, variables=(), traced=False, **options):
    """Two runs, so that the second reads the state that the first has left."""
    program = ipusim.compile(builder, options=ipusim.Options(**options))
    program.run(inputs)
    values = program.run(inputs) | {name: program.read(name) for name in variables}
    return Result(program.report(), program.ir(), values, traced)


def builder_training():
    b = Builder()
    x = b.stream("x", (4, 8), batch_axis=0)
    w = b.variable("w", wave(8, 2))
    loss = b.reduce(b.op("square", b.matmul(x, w)), name="loss")
    (gradient,) = b.gradients(loss, [w])
    b.update(w, b.sub(w, b.mul(gradient, 0.01)))
    b.output(loss, anchor="all")
    return ran(b, {"x": wave(3, 4, 8)}, ["w"], traced=True, device_iterations=3)


def builder_control_flow():
    body = Builder("body")
    carried, row, whole = body.input((4,)), body.input((4,)), body.input((4, 4))
    following = body.add(body.matmul(carried, whole), row)
    body.output(following)
    body.output(body.reduce(following))
    then, otherwise = Builder("then"), Builder("otherwise")
    then.output(then.op("tanh", then.input((4,))))
    otherwise.output(otherwise.op("neg", otherwise.input((4,))))

    b = Builder()
    x, rows = b.stream("x", (4,)), b.stream("rows", (3, 4))
    last, sums = b.loop(body, 3, [x], [rows], [b.variable("w", wave(4, 4))])
    (chosen,) = b.cond(b.op("lt", b.reduce(sums), 0.0), then, otherwise, last)
    b.output(b.call(then, chosen)[0], "y")
    b.output(sums, "sums")
    return ran(b, {"x": wave(4), "rows": wave(3, 4)})


def builder_buffers_and_writes():
    b = Builder()
    counts = b.variable("counts", np.zeros(4))
    b.in_place("add", b.view("slice", counts, starts=(1,), stops=(3,), steps=(1,)), 5)
    remote = b.remote_buffer("remote", (4,), slots=2)
    total = b.add(b.load(remote, 1), b.load(b.host_buffer("x", (4,))))
    b.store(remote, total, 1)
    b.store(b.host_buffer("y", (4,)), b.op("exp", total))
    return ran(b, {"x": wave(4)}, ["counts", "remote"])


def builder_replicas_on_two_ipus():
    b = Builder()
    x = b.stream("x", (2, 4), batch_axis=0)
    offset = b.stream("offset", (4,), broadcast=True)
    own = b.variable("own", wave(2, 2, 4), per_replica=True)
    with b.settings(ipu=0):
        hidden = b.add(b.matmul(x, b.variable("w", wave(4, 4))), offset)
    with b.settings(ipu=1):
        total = b.op("all_reduce", hidden, groups=[[0, 1]], name="total")
        b.update(own, b.mul(own, total))
    b.output(total)
    inputs = {"x": wave(2, 2, 4), "offset": wave(4)}
    return ran(b, inputs, ["own"], replicas=2, ipus_per_replica=2)


def builder_pipeline_with_a_skip_connection():
    b = Builder()
    x = b.stream("x", (2, 4), batch_axis=0)
    results = [x]
    for stage in range(3):
        with b.settings(ipu=stage, stage=stage):
            results.append(b.matmul(results[-1], b.variable(f"w{stage}", wave(4, 4, phase=stage))))
    with b.settings(ipu=2, stage=2):
        b.output(b.add(results[1], results[3]), "y", "all")
    return ran(b, {"x": wave(4, 2, 4)}, ipus_per_replica=3, pipeline=True, device_iterations=4)


def builder_sharded_ops():
    b = Builder()
    x = b.stream("x", (8, 4))
    product = b.matmul(x, b.variable("w", wave(4, 4)))
    total = b.reduce(b.op("square", product), name="total")
    b.output(total)
    shard(b.graph, product, ShardingPlan(4, {x: Split(axis=0)}, method="loop"))
    return ran(b, {"x": wave(8, 4)})


PROGRAMS = [
    builder_training,
    builder_control_flow,
    builder_buffers_and_writes,
    builder_replicas_on_two_ipus,
    builder_pipeline_with_a_skip_connection,
    builder_sharded_ops,
]
