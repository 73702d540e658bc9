"""Products with a filled operand, then a reduction, which XLA miscompiles if it fuses them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim

X = np.random.default_rng(0).random((784, 64), "f")


def fill(*shape):
    return jnp.full(shape, 0.5)


def conv(x, side):
    layout = "NHWC", "HWIO", "NHWC"
    x, kernel = x.reshape(1, 28, 28, 64), fill(side, side, 64, 128)
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def in_loop(x):
    w = fill(64, 256)
    return lax.map(lambda part: jnp.maximum(part @ w, 0).sum(1), jnp.stack([x, x + 1]))


PRODUCTS = {
    "fill": lambda x: x @ fill(64, 256),
    "on the left": lambda x: (fill(256, 64) @ x.T).T,
    "constant": lambda x: x @ np.full((64, 256), 0.5, "f"),
    "computed scalar": lambda x: x @ jnp.exp(fill(256, 64) * x[0, 0]).T,
    "joined": lambda x: x @ jnp.concatenate([fill(32, 256), fill(32, 256)]),
    "batched": lambda x: x.reshape(4, -1, 64) @ jnp.broadcast_to(x[:4, :1, None], (4, 64, 256)),
    "through a call": lambda x: jax.checkpoint(jnp.matmul)(x, jax.jit(lambda: fill(64, 256))()),
    "in a loop": in_loop,
    "pointwise": lambda x: conv(x, 1),
    "convolution": lambda x: conv(x, 3),
    "gradient": jax.grad(lambda x: (x @ fill(256, 64).T).var() + (x @ x.T).sum()),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_values_are_those_of_one_op_at_a_time(name):
    def function(x):
        return jnp.maximum(PRODUCTS[name](x), 0).sum(-1)

    with jax.disable_jit():
        expected = function(X)
    np.testing.assert_allclose(ipusim.jit(function)(X), expected, rtol=1e-4)


@pytest.mark.parametrize("setting", [{"execution": "tiled"}, {"replicas": 2}, {"accumulation": 2}])
def test_under_options(setting):
    function = ipusim.jit(lambda x: (x @ fill(64, 256)).max(1), options=ipusim.Options(**setting))
    np.testing.assert_allclose(function(X), X.sum(1) / 2, rtol=1e-4)


def test_a_derivative_from_outside():
    function = ipusim.jit(lambda x: jax.nn.relu(x @ fill(64, 256)).sum(1))
    _, slopes = jax.jit(lambda x: jax.jvp(function, (x,), (x,)))(X)
    np.testing.assert_allclose(slopes, X.sum(1) * 128, rtol=1e-4)


def test_other_products_are_left_alone():
    prepared = ipusim.jit(lambda x: x @ jnp.broadcast_to(x[0], (64, 64)) @ x.T).inspect(X)
    assert "write_out" not in {op.kind for op in prepared.runnable.ops()}
