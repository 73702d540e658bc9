import dataclasses

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ipusim.ir.errors import Error
from ipusim.optimizers import (
    LAMB,
    SGD,
    Adam,
    AdamW,
    AutomaticLossScaling,
    ClipNorm,
    FixedLossScaling,
    RMSProp,
)

PARAMS = {
    "dense": {"bias": np.float32([1, 2]), "kernel": np.float32([3, 4])},
    "head": {"bias": np.float32([5, 6])},
}


def one_update(optimizer, grads=PARAMS):
    return optimizer.update(grads, optimizer.init(PARAMS), PARAMS)


def test_values_per_weight_by_name_parent_and_pattern():
    overrides = {
        "dense": {"learning_rate": 2.0},
        "*/bias": {"weight_decay": 1.0},
        "dense/bias": {"learning_rate": 3.0, "momentum": 0.5},
    }
    updates, state = one_update(SGD(1.0, per_weight=overrides))
    np.testing.assert_allclose(updates["dense"]["kernel"], [-6, -8])
    np.testing.assert_allclose(updates["dense"]["bias"], [-6, -12])
    np.testing.assert_allclose(updates["head"]["bias"], [-10, -12])
    assert len(jax.tree.leaves(state.accl1)) == 1


def test_each_group_is_clipped_by_its_own_norm():
    groups = [ClipNorm(1.0, ["dense"]), ClipNorm(100.0, "head/bias")]
    updates, _ = one_update(SGD(1.0, clip=groups))
    np.testing.assert_allclose(updates["dense"]["kernel"], -np.array([3, 4]) / 30**0.5, rtol=1e-6)
    np.testing.assert_allclose(updates["head"]["bias"], [-5, -6])


def test_zero_gradients_survive_clipping():
    updates, _ = one_update(SGD(1.0, clip=1.0), jax.tree.map(np.zeros_like, PARAMS))
    assert not np.any(jax.tree.leaves(updates))


def test_works_inside_optax_and_agrees_with_it():
    schedule = optax.linear_schedule(0.1, 0.01, 3)
    ours = optax.chain(AdamW(schedule, weight_decay=0.2, clip=2.0), optax.scale(0.5))
    theirs = optax.chain(
        optax.clip_by_global_norm(2.0),
        optax.adamw(schedule, eps=1e-6, weight_decay=0.2),
        optax.scale(0.5),
    )
    results = []
    for optimizer in (ours, theirs):
        state, update = optimizer.init(PARAMS), jax.jit(optimizer.update)
        for _ in range(3):
            updates, state = update(PARAMS, state, PARAMS)
        results.append(jax.tree.leaves(updates))
    np.testing.assert_allclose(*results, rtol=1e-4)


def test_flax_can_serialise_the_state():
    _, state = one_update(Adam(clip=1.0))
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    assert jax.tree.structure(restored) == jax.tree.structure(state)


def test_a_replacement_keeps_the_state_and_does_not_retrace():
    old, traces = SGD(1.0, momentum=0.5, clip=100.0), []

    @jax.jit
    def update(state):
        traces.append(None)
        return old.update(PARAMS, state, PARAMS)

    _, state = update(old.init(PARAMS))
    updates, _ = update(dataclasses.replace(old, learning_rate=2.0).adopt(state))
    np.testing.assert_allclose(updates["head"]["bias"], -2 * 1.5 * PARAMS["head"]["bias"])
    assert len(traces) == 1


def test_combined_momentum_feels_a_change_one_step_later():
    old = SGD(1.0, momentum=0.5, combined=True)
    new = dataclasses.replace(old, momentum=0.0)
    state = new.adopt(one_update(old)[1])
    for factor in (1.5, 1.0):
        updates, state = new.update(PARAMS, state, PARAMS)
        np.testing.assert_allclose(updates["head"]["bias"], -factor * PARAMS["head"]["bias"])


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        (Adam(), LAMB(), "LAMB"),
        (SGD(), SGD(momentum=0.9), "momentum"),
        (RMSProp(), RMSProp(centered=True), "centered=True"),
        (SGD(), SGD(clip=1.0), "clipping group"),
        (SGD(), SGD(per_weight={"head": {"learning_rate": 1}}), "'head'"),
        (SGD(loss_scaling=2), SGD(loss_scaling="auto"), "automatic loss scaling"),
        (optax.adam(0.1), Adam(), "another structure"),
    ],
)
def test_a_replacement_of_another_structure_is_refused(old, new, difference):
    with pytest.raises(Error, match=difference):
        new.adopt(old.init(PARAMS))


def test_half_weights_get_half_updates_and_the_chosen_state_type():
    params = {"w": jnp.ones(2, jnp.float16)}
    optimizer = Adam(state_dtype={"accl1": None})
    updates, state = optimizer.update(params, optimizer.init(params), params)
    dtypes = [tree["w"].dtype for tree in (updates, state.accl1, state.accl2)]
    assert dtypes == [jnp.float16, jnp.float16, jnp.float32]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: SGD(-1.0), "learning_rate must be"),
        (lambda: Adam(beta1=1.0), "beta1 must be"),
        (lambda: SGD(velocity_scaling=0), "above 0"),
        (lambda: SGD(momentum=0.9, nesterov=True, dampening=0.1), "dampened"),
        (lambda: SGD(loss_scaling="dynamic"), "auto"),
        (lambda: Adam(weight_decay_mode="L2"), "Did you mean 'l2'"),
        (lambda: Adam(state_dtype="int32"), "floating-point"),
        (lambda: SGD(per_weight={"head": {"learningrate": 1}}), "Did you mean 'learning_rate'"),
        (lambda: SGD(per_weight={"head/bais": {}}).init(PARAMS), "Did you mean 'head/bias'"),
        (lambda: SGD(clip=[1.0, ClipNorm(1.0, "head")]).init(PARAMS), "two clipping groups"),
        (lambda: SGD().init({"ids": np.arange(3)}), "'ids' is int32"),
        (lambda: LAMB().update(PARAMS, LAMB().init(PARAMS)), "pass `params`"),
    ],
)
def test_bad_settings_name_their_cause(attempt, message):
    with pytest.raises(Error, match=message):
        attempt()


def test_a_fixed_scale_is_float32_beyond_the_range_of_half():
    scaling = SGD(loss_scaling=2.0**20).loss_scaling
    assert scaling == FixedLossScaling(2.0**20)
    assert scaling.scale(scaling.init()) == np.float32(2**20)


def test_automatic_scaling_follows_the_histogram_and_skips_overflow():
    scaling = AutomaticLossScaling(8.0, period=2, max_scale=16.0)
    state, update, seen = scaling.init(), jax.jit(scaling.update), []
    for largest in (1, 1, 1, 1, 9000, 1, np.inf, np.nan, 1):
        state, finite = update(state, {"w": np.float16([0, -largest])})
        seen.append((float(scaling.scale(state)), bool(finite)))
    assert [scale for scale, _ in seen] == [8, 16, 16, 16, 16, 8, 4, 2, 2]
    assert [finite for _, finite in seen] == [True] * 6 + [False, False, True]
