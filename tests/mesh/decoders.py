"""A tiny decoder, and what plain JAX makes of it in a few steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipusim
from benchmarks.models import random_like
from benchmarks.models.decoder import Decoder

EVERYTHING = ("weights", "optimizer_state", "accumulators", "activations")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
BATCH = dict(
    zip(("tokens", "labels"), np.random.default_rng(0).integers(0, 40, (2, 16, 8)), strict=True)
)


def tiny(is_scanned=True):
    return Decoder(32, 4 if is_scanned else 2, 4, 2, 48, 40, 8, is_scanned, jnp.float32)


@functools.cache
def expected(model, steps=3):
    params, gradient = random_like(model.params()), jax.jit(jax.grad(model.loss))
    state = OPTIMIZER.init(params)
    for _ in range(steps):
        changes, state = OPTIMIZER.update(gradient(params, BATCH), state, params)
        params = optax.apply_updates(params, changes)
    return params


def trainer(model, **options):
    return ipusim.Trainer(
        model.loss, OPTIMIZER, options=ipusim.Options(verify_passes=True, **options)
    )


def trained(trainer, state, steps=3):
    for _ in range(steps):
        state, _ = trainer.step(state, BATCH)
    return state


def assert_close(found, wanted, atol=2e-6):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=atol, rtol=1e-5)


def assert_trains_as_jax_does(model, verifies=False, **options):
    """Returns the prepared program."""
    own, params = trainer(model, **options), random_like(model.params())
    assert_close(trained(own, own.init(params)).params, expected(model))
    if verifies:
        own.verify(params, BATCH)
    return own.inspect(params, BATCH).program
