"""Under tiled execution, tiles lie on JAX's devices as shards. The tests have four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import ipusim
from ipusim.tiles import tile_gather, tile_map, tile_put_sharded

TILED, TILES = {"execution": "tiled"}, tuple(range(16))
X = np.random.default_rng(0).normal(size=(16, 32)).astype("float32")


def shards(x):
    return [shard.data.shape for shard in x.addressable_shards]


def sines(x):
    return tile_map(lax.sin_p, tile_put_sharded(x, TILES))


def test_each_device_keeps_its_tiles_until_they_exchange():
    def shifted(x):
        return tile_gather(sines(x), np.roll(TILES, 1), TILES)

    local, moving = (ipusim.jit(each, options=TILED) for each in (sines, shifted))
    y = local(X).array
    assert shards(y) == shards(moving(y).array) == [(4, 32)] * 4
    np.testing.assert_allclose(moving(y).array, np.roll(np.sin(np.sin(X)), 1, 0), atol=1e-6)
    moves = [
        any(kind in each.lower(y).compile().as_text() for kind in ("all-", "collective-"))
        for each in (local, moving)
    ]
    assert moves == [False, True]
    assert local.report(y) == local.report(X)


def test_large_tensors_stay_sharded_between_ops_and_in_results():
    x, chain = (
        np.ones((1024, 512), "float32"),
        ipusim.jit(lambda x: jnp.sin(x * 2) + x, options=TILED),
    )
    assert shards(chain(x)) == [(256, 512)] * 4
    assert "all-gather" not in chain.lower(x).compile().as_text()


def test_replicas_and_tiles_share_the_devices():
    both = ipusim.pmap(lambda x: sines(lax.psum(x, "i") + x).array, "i", options=TILED)
    y = both(np.stack([X, 2 * X]))
    assert shards(y) == [(1, 8, 32)] * 4
    np.testing.assert_allclose(y, np.sin([4 * X, 5 * X]), atol=1e-5)


def test_replicas_train_on_shared_tiles():
    def loss(w, x):
        return jnp.square(jnp.tanh(x @ w)).mean()

    w, x = np.resize(X, (128, 128)) / 16, np.resize(X, (256, 128))
    options = TILED | {"replicas": 2, "shard_optimizer_state": True}
    trainer = ipusim.Trainer(loss, optax.sgd(1.0, 0.0), options=options)
    state = trainer.init(w)
    for _ in range(2):
        state, w = trainer.step(state, x)[0], w - jax.grad(loss)(w, x)
    np.testing.assert_allclose(state.params, w, atol=1e-5)
