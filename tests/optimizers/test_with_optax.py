"""Optax's wrappers and tree tools treat our optimizers as they do its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import tree_utils

import ipusim
from ipusim.optimizers import LAMB, SGD, AdaDelta, AdaGrad, Adam, AdaMax, AdamW, RMSProp

PARAMS = {"b": jnp.float32([0.5]), "w": jnp.float32([1, -2, 3])}
SCHEDULE = optax.linear_schedule(0.1, 0.01, 3)
KINDS = [SGD, Adam, AdamW, AdaMax, LAMB, AdaGrad, RMSProp, AdaDelta]
each_kind = pytest.mark.parametrize("kind", KINDS)


def trained(optimizer, state=None, wrap=lambda f: f, steps=3):
    params, update = PARAMS, wrap(optimizer.update)
    state = optimizer.init(params) if state is None else state
    for _ in range(steps):
        changes, state = update(params, state, params)
        params = optax.apply_updates(params, changes)
    return params


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-5), actual, expected)


@each_kind
@pytest.mark.parametrize("is_injected", [False, True])
def test_tree_tools(kind, is_injected):
    settings = {"per_weight": {"b": {"weight_decay": 0.1}}, "clip": 2.0}
    settings |= {"momentum": 0.9} if kind is SGD else {}
    optimizer = (optax.inject_hyperparams(kind) if is_injected else kind)(0.25, **settings)
    state = optimizer.init(PARAMS)
    assert tree_utils.tree_get(state, "learning_rate") == 0.25
    changed = tree_utils.tree_set(state, learning_rate=jnp.float32(0.5))
    assert jax.tree.structure(changed) == jax.tree.structure(state)
    assert_close(trained(optimizer, changed), trained(kind(0.5, **settings)))
    mapped = tree_utils.tree_map_params(optimizer, lambda x, w: w, state, PARAMS)
    assert_close(tree_utils.tree_get(mapped, "accl1"), PARAMS)
    assert tree_utils.tree_get(mapped, "step") == 0


@each_kind
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_injected_schedules(kind, wrap):
    expected = trained(kind(SCHEDULE))
    for factory in (kind, lambda learning_rate: optax.chain(kind(learning_rate))):
        assert_close(trained(optax.inject_hyperparams(factory)(SCHEDULE), wrap=wrap), expected)


def test_injection_in_a_trainer_matches_optax():
    def after_three_steps(optimizer):
        trainer = ipusim.Trainer(lambda p, x: (x @ p["w"] + p["b"]).var() + p["b"][0], optimizer)
        state = trainer.init(PARAMS)
        for _ in range(3):
            state, _ = trainer.step(state, np.eye(3, dtype="f"))
        return state.params

    ours = optax.inject_hyperparams(AdamW)(
        SCHEDULE, weight_decay=0.1, clip=SCHEDULE, loss_scaling=8
    )
    clip = optax.inject_hyperparams(optax.clip_by_global_norm)(SCHEDULE)
    theirs = optax.chain(clip, optax.adamw(SCHEDULE, eps=1e-6, weight_decay=0.1))
    assert_close(after_three_steps(ours), after_three_steps(theirs))


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda inner: optax.chain(optax.clip(1.0), inner),
        lambda inner: optax.masked(inner, {"b": False, "w": True}),
        lambda inner: optax.masked(inner, {"b": False, "w": False}),
        lambda inner: optax.MultiSteps(inner, 2),
    ],
)
def test_wrappers_match_optax(wrapper):
    ours, theirs = wrapper(Adam(0.1)), wrapper(optax.adam(0.1, eps=1e-6))
    states = (tree_utils.tree_map_params(x, jnp.ones_like, x.init(PARAMS)) for x in (ours, theirs))
    assert_close(*(trained(x, s, jax.jit, 4) for x, s in zip((ours, theirs), states, strict=True)))


def test_only_an_injected_decay_needs_the_weights():
    for decay in (0.0, 0.1):
        optimizer = optax.inject_hyperparams(SGD)(
            0.5, nesterov=True, momentum=0, weight_decay=decay
        )
        changes, _ = jax.jit(optimizer.update)(PARAMS, optimizer.init(PARAMS))
        assert_close(changes["w"], PARAMS["w"] * (np.nan if decay else -0.5))
    with pytest.raises(ipusim.Error, match="pass `params`"):
        optimizer.update(PARAMS, optimizer.init(PARAMS))


def test_an_array_that_the_user_gives_stays_in_the_state():
    optimizer = Adam(jnp.float32(0.5))
    state = Adam(0.25).adopt(optimizer.init(PARAMS))
    assert_close(trained(optimizer, state), trained(Adam(0.25)))
