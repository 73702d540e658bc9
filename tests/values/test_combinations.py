"""Options that have to work together."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from tests.checks import assert_trees_close, normal
from tests.values.drawn import OFFLOADABLE


def squares(w, x):
    return ((x @ w) ** 2).mean()


@pytest.mark.filterwarnings("ignore::ipusim.IpusimWarning")
def test_a_pipeline_with_everything_offloaded():
    @jax.checkpoint
    def block(x, a, b, c):
        a, b, c = (w.astype(x.dtype) for w in (a, b, c))
        return x + (jax.nn.silu(x @ a) * (x @ b)) @ c

    def loss(blocks, x):
        for weights in blocks:
            x = block(x, *weights)
        return x.astype("float32").mean()

    def step(**options):
        trainer = ipusim.Trainer(loss, optax.sgd(0.1, 0.9), options={"accumulation": 8, **options})
        blocks = [[normal(8, 8, seed=3 * n + k) / 4 for k in range(3)] for n in range(3)]
        return trainer.step(trainer.init(blocks), normal(16, 8).astype(jnp.bfloat16))[0].params

    assert_trees_close(step(ipus_per_replica=4, pipeline=True, offload=OFFLOADABLE), step(), 1e-2)


def test_checks_pass_over_the_padding_of_a_shard():
    def step(x, **more):
        options = {"replicas": 2, "floating_point_checks": True, **more}
        trainer = ipusim.Trainer(squares, optax.adam(0.1, eps=0.0), options=options)
        return trainer.step(trainer.init(jnp.ones(3)), x)[0].params

    x = np.ones((4, 3), np.float32)
    assert_trees_close(step(x, shard_optimizer_state=True), step(x))
    with pytest.raises(ipusim.Error, match=r"(?i)nan|invalid"):
        step(x * np.float32([1, 1, 0]), shard_optimizer_state=True)


@pytest.mark.parametrize("side", [2**17, 2**25])
def test_a_report_on_a_huge_sharded_weight(side):
    options = {"replicas": 4, "shard_optimizer_state": True}
    shapes = (jax.ShapeDtypeStruct((n, side), "float32") for n in (side, 4))
    report = ipusim.Trainer(squares, optax.adam(0.1), options=options).report(*shapes)
    assert report.peak_tile_bytes > 4 * side**2 / 1472


def test_lookahead_trains_as_in_optax():
    optimizer, x = optax.lookahead(optax.sgd(0.1), 2, 0.5), normal(4, 3)
    params = optax.LookaheadParams.init_synced(jnp.ones(3))
    trainer = ipusim.Trainer(lambda p, x: squares(p.fast, x), optimizer, options={"replicas": 2})
    state, own = trainer.init(params), optimizer.init(params)
    for _ in range(3):
        state, _ = trainer.step(state, x)
        changes, own = optimizer.update(jax.grad(squares)(params.fast, x), own, params)
        params = optax.apply_updates(params, changes)
    assert_trees_close(state.params, params)
