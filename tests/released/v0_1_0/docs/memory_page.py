import jax
import jax.numpy as jnp
import optax

import ipusim


def loss(weights, x):
    for w in weights:
        x = x + jax.nn.gelu(x @ w)
    return jnp.square(x).mean()


weights = [jax.ShapeDtypeStruct((256, 256), "float32")] * 16
batch = jax.ShapeDtypeStruct((8192, 256), "float32")


def report(loss, **options):
    trainer = ipusim.Trainer(loss, optax.adam(1e-3), options=ipusim.Options(**options))
    return trainer.report(weights, batch)


plain = report(loss)
assert report(loss, recompute="auto").peak_tile_bytes < plain.peak_tile_bytes / 2
assert report(loss, batch_serialization=8).peak_tile_bytes < plain.peak_tile_bytes / 2


def marked_loss(weights, x):
    for w in weights:
        hidden = x @ w
        with ipusim.settings(recompute=True):  # False keeps the results under any policy
            activated = jax.nn.gelu(hidden)
        x = x + activated
    return jnp.square(x).mean()


assert report(marked_loss).peak_tile_bytes < plain.peak_tile_bytes


def logits(x, table):
    with ipusim.settings(serialize_matmul=("output_channels", 4)):
        return x @ table


assert "matmul_serialization" in ipusim.jit(logits).ir(jnp.ones((2, 8)), jnp.ones((8, 32)))


import numpy as np

from ipusim.ir import Builder, ShardingPlan, Split, shard

b = Builder()
x = b.stream("x", (8, 4))
product = b.matmul(x, b.variable("w", np.ones((4, 4))))
total = b.reduce(product, name="total")
b.output(total)

plan = shard(b.graph, product, ShardingPlan(4, {x: Split(axis=0)}, method="loop"))
shard(b.graph, total, plan)

assert [op.kind for op in b.graph.ops].count("loop") == 1
assert ipusim.compile(b).run({"x": np.ones((8, 4))})["total"] == 128
