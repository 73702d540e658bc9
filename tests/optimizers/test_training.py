"""The optimizers inside `Trainer`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim.optimizers import LAMB, SGD, AdamW, AutomaticLossScaling

RNG = np.random.default_rng(0)
SHAPES = {"w1": (3, 5), "b1": (5,), "w2": (5, 2), "b2": (2,)}
PARAMS = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
BATCH = RNG.normal(size=(8, 3)).astype(np.float32)


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]) ** 2)


def train(trainer, steps=3):
    state = trainer.init(PARAMS)
    for _ in range(steps):
        state, _ = trainer.step(state, BATCH)
    return trainer.params(state)


def train_in_jax(optimizer, steps=3):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params, BATCH), state, params)
        return optax.apply_updates(params, updates), state

    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(steps):
        params, state = step(params, state)
    return params


def assert_close(params, expected):
    for name in expected:
        np.testing.assert_allclose(params[name], expected[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (AdamW(0.01, weight_decay=0.1, per_weight={"b*": {"weight_decay": 0.0}}), {}),
        (LAMB(0.01, clip=0.5, loss_scaling=64), {"accumulation": 2, "replicas": 2}),
        (SGD(0.1, momentum=0.9, combined=True, loss_scaling="auto"), {}),
        (optax.adam(0.01), {}),
    ],
)
def test_merged_updates_train_as_plain_jax_does(optimizer, options):
    trainer = ipusim.Trainer(
        loss, optimizer, options=ipusim.Options(merge_updates="all", verify_passes=True, **options)
    )
    assert "concat" in trainer.ir(PARAMS, BATCH)
    assert_close(train(trainer), train_in_jax(optimizer))


def test_the_threshold_decides_how_many_updates_remain():
    def roots(**options):
        trainer = ipusim.Trainer(loss, AdamW(), options=ipusim.Options(**options))
        return trainer.ir(PARAMS, BATCH).count("sqrt")

    by_threshold = [roots(merge_updates=size) for size in (8, 100, 128)]
    assert [roots(), *by_threshold, roots(merge_updates="all")] == [4, 4, 2, 1, 1]


@pytest.mark.parametrize("choice", [8, 100, "all"])
def test_a_note_says_when_no_updates_merge(choice):
    plain, merging = (
        ipusim.Trainer(loss, AdamW(), options=ipusim.Options(merge_updates=each))
        for each in ("none", choice)
    )
    is_idle = merging.ir(PARAMS, BATCH) == plain.ir(PARAMS, BATCH)
    notes = merging.report(PARAMS, BATCH).notes
    assert any("merge_updates has no effect" in note for note in notes) == is_idle == (choice == 8)


def test_merging_updates_outside_a_trainer_warns():
    with pytest.warns(ipusim.IpusimWarning, match="merge_updates has no effect"):
        ipusim.jit(loss, options=ipusim.Options(merge_updates="all"))(PARAMS, BATCH)


def half_loss(weight, x):
    """The gradient at the half product is 2**-26, which is below the smallest half."""
    product = weight.astype(np.float16) * x.astype(np.float16)
    return jnp.sum(product.astype(np.float32)) * 2**-26


@pytest.mark.parametrize(("scaling", "moved"), [(None, 0), (2.0**12, 1)])
def test_loss_scaling_rescues_a_gradient_that_underflows(scaling, moved):
    trainer = ipusim.Trainer(half_loss, SGD(2.0**26, loss_scaling=scaling))
    state, _ = trainer.step(trainer.init(np.float32([0])), np.float32([1]))
    assert trainer.params(state) == -moved


def test_automatic_scaling_skips_steps_until_the_gradient_fits():
    scaling = AutomaticLossScaling(2.0**43, max_scale=2.0**50)
    trainer = ipusim.Trainer(half_loss, SGD(2.0**26, loss_scaling=scaling))
    state, weights = trainer.init(np.float32([0])), []
    for _ in range(4):
        state, _ = trainer.step(state, np.float32([1]))
        weights.append(trainer.params(state).item())
    assert weights == [0, 0, -1, -2]
