"""Programs that are costed and never run, large enough for each constant of the model to show.

They are built op by op, so that their reports are the same under every version of JAX.
"""

import ipusim
from ipusim.ir import Builder
from tests.golden.case import Result


def costed(builder, **options):
    program = ipusim.compile(builder, options=ipusim.Options(**options))
    return Result(program.report(), program.ir(), traced=False)


def cost_matmuls():
    b = Builder()
    x = b.stream("x", (256, 512), "float16")
    hidden = b.op("tanh", b.matmul(x, b.stream("w", (512, 384), "float16")))
    b.output(b.matmul(b.transpose(hidden), x), "y")
    return costed(b)


def cost_convolutions_and_pool():
    b = Builder()
    ones, axes = (1, 1), (0, 3, 1, 2)
    geometry = {
        "lhs_spec": axes,
        "rhs_spec": (3, 2, 0, 1),
        "out_spec": axes,
        "strides": ones,
        "padding": (ones, ones),
        "lhs_dilation": ones,
        "rhs_dilation": ones,
    }
    x = b.stream("x", (4, 56, 56, 3), "float16")
    x = b.op("conv", x, b.stream("dense", (3, 3, 3, 32), "float16"), **geometry)
    x = b.op("conv", x, b.stream("wide", (3, 3, 1, 32), "float16"), feature_groups=32, **geometry)
    pooled = b.op(
        "pool",
        x,
        op="max",
        window=(1, 2, 2, 1),
        strides=(1, 2, 2, 1),
        padding=((0, 0),) * 4,
        input_dilation=(1,) * 4,
        window_dilation=(1,) * 4,
    )
    b.output(pooled, "y")
    return costed(b)


def cost_gather_and_scatter():
    b = Builder()
    table, ids = b.stream("table", (30_000, 64)), b.stream("ids", (512, 1), "int32")
    rows = b.op(
        "gather",
        table,
        ids,
        offset_dims=(1,),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
        slice_sizes=(1, 64),
    )
    axes = {
        "update_window_dims": (1,),
        "inserted_window_dims": (0,),
        "scatter_dims_to_operand_dims": (0,),
    }
    for op in ("add", "max"):
        b.output(b.op("scatter", table, ids, rows, op=op, **axes), op)
    return costed(b)


def cost_reductions_and_elementwise():
    b = Builder()
    x = b.stream("x", (1023, 777), "float16")
    b.output(b.reduce(b.op("exp", b.mul(b.add(x, 1.0), x)), [0]), "columns")
    b.output(b.reduce(x, [1], "max"), "rows")
    b.output(b.add(b.transpose(x), b.stream("other", (777, 1023), "float16")), "sum")
    return costed(b)


def cost_rearrangement():
    # Each tile receives more pieces than the exchange code has room for.
    b = Builder()
    x = b.op("exp", b.stream("x", (4096, 4096)))
    spread = b.op("broadcast", x, shape=(2, 4096, 4096), axes=(1, 2))
    b.output(b.add(x, b.transpose(x)), "y")
    b.output(b.add(b.stream("other", (2, 4096, 4096)), spread), "z")
    return costed(b)


def cost_transfers():
    b = Builder()
    with b.settings(ipu=0):
        x = b.add(b.load(b.remote_buffer("remote", (4096,))), b.load(b.host_buffer("x", (4096,))))
    with b.settings(ipu=1):
        b.output(b.op("all_reduce", x, groups=[[0, 1]]), "y")
    return costed(b, ipus_per_replica=2, replicas=2)


def cost_attention_across_racks():
    b = Builder()
    x = b.stream("x", (2048, 64), "float16")
    weights = b.op("exp", b.matmul(x, b.transpose(x)))
    weights = b.op("div", weights, b.reshape(b.reduce(weights, [1]), (2048, 1)))
    b.output(b.op("all_reduce", b.matmul(weights, x), groups=[list(range(128))]), "y")
    return costed(b, replicas=128)


PROGRAMS = [
    cost_matmuls,
    cost_convolutions_and_pool,
    cost_gather_and_scatter,
    cost_reductions_and_elementwise,
    cost_rearrangement,
    cost_transfers,
    cost_attention_across_racks,
]
