"""What micro-batches and replicas draw, and how their integer state is combined."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import ipusim
from tests.checks import assert_trees_close, normal

SPLITS = [{"accumulation": 4}, {"replicas": 2}, {"replicas": 8}, {"device_iterations": 2}]


def looped(key, x):
    def step(h, key):
        return h + jax.random.uniform(key, h.shape), None

    return jax.lax.scan(step, x, jax.random.split(key, 3))[0]


@pytest.mark.parametrize("options", SPLITS, ids=str)
@pytest.mark.parametrize(
    "function",
    [
        jax.random.categorical,
        lambda key, x: x + jax.random.normal(key, x.shape[::-1]).T,
        lambda key, x: x + jax.random.normal(key, x.shape[1:]),
        lambda key, x: jax.vmap(jax.random.categorical)(jax.random.split(key, len(x)), x),
        looped,
    ],
    ids=["categorical", "transposed", "shared", "a_key_a_sample", "looped"],
)
def test_a_split_function_draws_what_the_whole_does(function, options):
    arguments = jax.random.key(0), jnp.zeros((8, 100))
    assert_trees_close(ipusim.jit(function, options=options)(*arguments), function(*arguments))


def test_raw_keys_and_other_generators_do_too():
    for key in (jax.random.PRNGKey(1), jax.random.key(1, impl="rbg")):
        arguments = key, jnp.zeros((8, 100))
        found = ipusim.jit(jax.random.categorical, options={"accumulation": 4})(*arguments)
        assert_trees_close(found, jax.random.categorical(*arguments))


def test_an_onnx_models_micro_batches_draw_their_own():
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 4] x) => (float[N, 4] y) { y = RandomUniformLike(x) }""")
    model = ipusim.load(proto, options=ipusim.Options(replicas=2, accumulation=2))
    assert len(np.unique(model.run({"x": normal(8, 4)})["y"])) == 32


def test_a_pmap_that_is_given_one_key_draws_the_same():
    draw = ipusim.pmap(lambda key, x: x + jax.random.normal(key, x.shape), in_axes=(None, 0))
    first, second = draw(jax.random.key(0), jnp.zeros((2, 4)))
    assert (first == second).all()


@pytest.mark.parametrize("options", [{"replicas": 4}, {"replicas": 2, "accumulation": 2}], ids=str)
def test_nnx_dropout_differs_by_replica_and_micro_batch(options, nnx):
    definition, rngs = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def loss(w, x, state):
        layer = nnx.merge(definition, state, copy=True)
        y = layer(x)
        return (w * y).mean(), nnx.state(layer), y

    trainer = ipusim.Trainer(loss, optax.sgd(0.1), has_aux=True, options=options)
    state, (_, first) = trainer.step(trainer.init(1.0, rngs), jnp.ones((4, 64)))
    _, (_, second) = trainer.step(state, jnp.ones((4, 64)))
    assert len(np.unique(np.reshape([first, second], (8, 64)), axis=0)) == 8


def test_keys_that_are_folded_with_the_number_of_a_sample_differ():
    def loss(w, x, state):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(state, jnp.arange(len(x)))
        return (w * x).mean(), state, jax.vmap(jax.random.uniform)(keys)

    options = {"replicas": 2, "accumulation": 2}
    trainer = ipusim.Trainer(loss, optax.sgd(0.1), has_aux=True, options=options)
    _, (_, drawn) = trainer.step(trainer.init(1.0, jax.random.key(0)), jnp.ones(8))
    assert_trees_close(drawn.ravel(), loss(1.0, jnp.ones(8), jax.random.key(0))[2])
    trainer.verify(1.0, jnp.ones(8), jax.random.key(0))


@pytest.mark.parametrize(
    ("values", "combined"),
    [
        (np.int32([0, 2, 2, 0]), 1),
        (np.int32([1, 2, 2, 1]), 2),
        (np.int32([-3, -2, -2, -3]), -2),
        (np.int32([2**31 - 1] * 4), 2**31 - 1),
        (np.uint8([255, 255, 251, 255]), 254),
        (np.array([False, False, True, False]), True),
    ],
)
def test_integer_state_is_averaged_and_a_boolean_is_true_if_any_is(values, combined):
    trainer = ipusim.Trainer(lambda w, x, state: (w, x[0]), optax.sgd(0.1), options={"replicas": 4})
    state, _ = trainer.step(trainer.init(1.0, values[0]), values)
    assert (state.model_state, state.model_state.dtype) == (combined, values.dtype)
    trainer.verify(1.0, values, values[0])
