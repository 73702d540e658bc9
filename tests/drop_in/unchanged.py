"""A script that never names the emulator. Its arguments name the models whose losses it prints."""

import json
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax


def with_nnx(x):
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(len(x), len(x), rngs=rngs), nnx.relu, nnx.Linear(len(x), len(x), rngs=rngs)
    )
    optimizer, x = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), jnp.asarray(x)

    @nnx.jit
    def nnx_step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
        optimizer.update(model, gradients)
        return loss

    while True:
        yield nnx_step(model, optimizer, x)


def with_equinox(x):
    @eqx.filter_jit
    def equinox_step(model, x):
        loss, gradients = eqx.filter_value_and_grad(lambda m: jnp.square(jax.vmap(m)(x)).mean())(
            model
        )
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss

    model, x = eqx.nn.MLP(len(x), len(x), len(x), 1, key=jax.random.key(0)), jnp.asarray(x)
    while True:
        model, loss = equinox_step(model, x)
        yield loss


def loss_of(weights, x):
    return jnp.square(jnp.tanh(x @ weights[0]) @ weights[1] - x).mean()


def descended(weights, gradients):
    return [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]


def with_pmap(x):
    def pmap_step(weights, x):
        loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_of)(weights, x), "i")
        return descended(weights, gradients), loss

    step, weights = jax.pmap(pmap_step, "i"), [np.stack([x / len(x)] * 4)] * 2
    x = x.reshape(4, -1, len(x))
    while True:
        weights, loss = step(weights, x)
        yield loss


def with_shardings(x):
    @jax.jit
    def sharded_step(weights, x):
        loss, gradients = jax.value_and_grad(loss_of)(weights, x)
        return descended(weights, gradients), loss

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    *weights, x = (
        jax.device_put(each, jax.NamedSharding(mesh, jax.P(*axes)))
        for each, axes in [(x / len(x), (None, "model")), (x / len(x), ["model"]), (x, ["data"])]
    )
    while True:
        weights, loss = sharded_step(weights, x)
        yield loss


MODELS = {"nnx": with_nnx, "equinox": with_equinox, "pmap": with_pmap, "sharded": with_shardings}

if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
    runs = {name: MODELS[name](x) for name in sys.argv[1:]}
    print(
        json.dumps({k: [np.asarray(next(v)).tolist() for _ in range(3)] for k, v in runs.items()})
    )
