"""A small regression problem, and plain Optax to compare with."""

import jax
import jax.numpy as jnp
import optax

import ipusim
from tests.checks import normal

PARAMS = {"hidden": {"w": normal(3, 5) / 2, "b": normal(5, seed=1)}, "out": normal(5, 2, seed=2)}
BATCH = {"x": normal(16, 3, seed=3), "y": normal(16, 2, seed=4)}


def predict(params, x):
    hidden = ipusim.name(jnp.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"]), "h")
    return hidden @ params["out"]


def loss_fn(params, batch):
    return ((predict(params, batch["x"]) - batch["y"]) ** 2).mean()


def trainer(optimizer=None, loss=loss_fn, arguments=None, **options):
    chosen = ipusim.Options(verify_passes=True, **options)
    return ipusim.Trainer(loss, optimizer or optax.sgd(0.1), options=chosen, **(arguments or {}))


def train(trainer, steps=3, params=PARAMS, batch=BATCH):
    state, losses = trainer.init(params), []
    for _ in range(steps):
        state, loss = trainer.step(state, batch)
        losses.append(loss)
    return trainer.params(state), losses


def train_with_optax(optimizer, steps=3, params=PARAMS, batch=BATCH, loss=loss_fn):
    @jax.jit
    def step(params, state):
        value, gradients = jax.value_and_grad(loss)(params, batch)
        extras = {"value": value, "grad": gradients, "value_fn": lambda p: loss(p, batch)}
        update = optax.with_extra_args_support(optimizer).update
        changes, state = update(gradients, state, params, **extras)
        return optax.apply_updates(params, changes), state, value

    state, losses = optimizer.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state)
        losses.append(value)
    return params, losses
