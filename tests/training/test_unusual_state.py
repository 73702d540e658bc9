"""Keys in the state, optimizers with their own signatures, and doubles."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx.parser
import optax
import pytest
from jax import lax

import ipusim
from tests.checks import normal

PARAMS, BATCH = {"dense": {"w": normal(3, 3), "b": normal(3)}}, normal(6, 3)


def loss(params, x):
    return jnp.tanh(x @ params["dense"]["w"] + params["dense"]["b"]).mean()


def test_an_nnx_model_keeps_its_keys_in_the_model_state(tmp_path, nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    definition, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, x, state):
        model = nnx.merge(definition, params, state, copy=True)
        return jnp.square(model(x)).mean(), nnx.split(model, nnx.Param, ...)[2]

    trainer = ipusim.Trainer(loss, optax.sgd(0.1), options=ipusim.Options(accumulation=2))
    trainer.verify(params, BATCH, rest)
    state, _ = trainer.step(trainer.init(params, rest), BATCH)
    trainer.save(state, tmp_path / "run")
    resumed = trainer.restore(tmp_path / "run", params, rest)
    assert trainer.step(resumed, BATCH)[1] == trainer.step(state, BATCH)[1]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.noisy_sgd(0.1, key=jax.random.key(0)),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
    ],
    ids=["key in the state", "refuses extra arguments"],
)
def test_optax_optimizers(optimizer):
    trainer = ipusim.Trainer(loss, optimizer)
    state, _ = trainer.step(trainer.init(PARAMS), BATCH)
    changes, _ = optimizer.update(jax.grad(loss)(PARAMS, BATCH), optimizer.init(PARAMS), PARAMS)
    expected = optax.apply_updates(PARAMS, changes)
    np.testing.assert_allclose(state.params["dense"]["w"], expected["dense"]["w"], atol=1e-5)


def test_frozen_takes_patterns_and_refuses_a_mask():
    trainer = ipusim.Trainer(loss, optax.adam(0.1), frozen=["*/b"])
    assert trainer.init(PARAMS).optimizer_state[0].mu["dense"]["b"] is None
    with pytest.raises(ipusim.Error, match="not a mask"):
        ipusim.Trainer(loss, optax.sgd(0.1), frozen={"dense": False})


def test_doubles_accumulate_to_double_precision():
    with jax.enable_x64(True):
        params, batch = jax.tree.map(np.float64, (PARAMS, BATCH))
        trainer = ipusim.Trainer(loss, optax.sgd(1.0), options=ipusim.Options(accumulation=3))
        state, _ = trainer.step(trainer.init(params), batch)
        expected = params["dense"]["w"] - jax.grad(loss)(params, batch)["dense"]["w"]
        np.testing.assert_allclose(state.params["dense"]["w"], expected, atol=1e-13, rtol=0)


def test_a_result_of_a_branch_that_does_not_vary_needs_no_gradient():
    def loss(w, x):
        y, start = lax.cond(w[0] > 0, lambda: (x @ w, 1.0), lambda: (-x @ w, 2.0))
        return y.mean() * lax.while_loop(lambda c: c < 5, lambda c: c * 2, start)

    trainer, w = ipusim.Trainer(loss, optax.sgd(1.0)), normal(3)
    state, _ = trainer.step(trainer.init(w), BATCH)
    np.testing.assert_allclose(state.params, w - jax.grad(loss)(w, BATCH), atol=1e-5)


def test_the_gradient_of_an_integer_is_float0():
    gradient = jax.grad(lambda x, i: x[i].sum(), (0, 1), allow_int=True)
    assert ipusim.jit(gradient)(BATCH, np.array([1]))[1].dtype == jax.dtypes.float0


def test_a_loaded_model_brings_its_target_and_options():
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "g (float[N] x) => (float loss) <float w = {2}> "
        "{ y = Mul(x, w) loss = ReduceMean<keepdims=0>(y) }"
    )
    model = ipusim.load(proto, target="gc2", options=ipusim.Options(accumulation=2))
    trainer = ipusim.Trainer(model, optax.sgd(0.1))
    assert (trainer.target, trainer.options) == (model.target, model.options)
    with pytest.raises(ipusim.Error, match="dictionary"):
        trainer.step(trainer.init(), (normal(4),))
