import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim.ir import Builder
from tests.checks import assert_trees_close, normal

X = normal(4)
rounded = ipusim.custom_op(
    jnp.round,
    name="straight_through",
    shape=lambda x: x,
    gradient=lambda operands, y, dy: dy,
    cycles=lambda x: 250_000 * x.size,
)


def test_it_is_one_op_with_its_own_cost():
    function = ipusim.jit(lambda x: rounded(x) * 2)
    assert_trees_close(function(X), np.round(X) * 2)
    assert "name=straight_through" in function.ir(X)
    assert 1_000_000 <= function.report(X).cycles < 1_010_000


def test_its_gradient_is_used_by_jax_the_trainer_and_the_builder():
    def loss(w, x):
        return (rounded(w) * x).sum()

    assert_trees_close(jax.vmap(jax.grad(loss))(X[None], X[None]), X[None])
    trainer = ipusim.Trainer(loss, optax.sgd(1.0))
    assert_trees_close(trainer.step(trainer.init(X), X)[0].params, X * 0)
    b = Builder()
    x = b.stream("x", (4,))
    b.output(*b.gradients(b.mul(rounded.add_to(b, x), 3), [x]), "dx")
    np.testing.assert_array_equal(ipusim.compile(b).run({"x": X})["dx"], [3] * 4)


def test_without_a_gradient_jax_differentiates_the_function():
    both = ipusim.custom_op(lambda x, n: (jnp.sin(x) * n, n + 1))
    gradient = jax.grad(ipusim.jit(lambda x: both(x, 2)[0].sum()))(X)
    assert_trees_close(gradient, 2 * np.cos(X))


def test_rules_that_disagree_with_the_function():
    with pytest.raises(
        ipusim.Error, match=r"promises float32\[4\], but its function gives float32\[\]"
    ):
        ipusim.custom_op(jnp.sum, shape=lambda x: x)(X)
    with pytest.raises(ipusim.Error, match="must give an array or None"):
        jax.grad(ipusim.custom_op(jnp.sum, gradient=lambda xs, y, dy: dy))(X)
