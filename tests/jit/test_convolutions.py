"""The host's own forms of convolution and pooling give JAX's values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from tests.checks import assert_trees_close, normal


def assert_same_gradients(functions, *arguments):
    def everything(*arguments):
        return [
            jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), range(len(arguments)))(
                *arguments
            )
            for f in functions
        ]

    assert_trees_close(ipusim.jit(everything)(*arguments), jax.jit(everything)(*arguments), 2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_random_convolutions(seed):
    random = np.random.default_rng(seed)

    def convolution(groups, size):
        strides, spread, gaps = (tuple(random.integers(1, 3, 2).tolist()) for _ in range(3))
        padding = random.integers(0, size, (2, 2)).tolist()
        spread = spread if size > 1 else None
        return lambda x, w: lax.conv_general_dilated(
            x, w[:, : 4 // groups, :size, :size], strides, padding, spread, gaps, None, groups
        )

    cases = [convolution(groups, size) for groups, size in ((1, 1), (1, 3), (2, 2), (4, 3))]
    assert_same_gradients(cases, normal(2, 4, 7, 6), normal(4 * (1 + seed % 2), 4, 3, 3) / 4)


@pytest.mark.parametrize("seed", range(3))
def test_random_pools_with_ties(seed):
    random = np.random.default_rng(seed)

    def pool(combine, start):
        window, strides = ((*random.integers(1, 4, 2).tolist(), 1 + seed % 2) for _ in range(2))
        padding = [tuple(random.integers(0, w, 2).tolist()) for w in window]
        return lambda x: lax.reduce_window(x, start, combine, window, strides, padding)

    cases = [pool(lax.max, -np.inf) for _ in range(3)] + [pool(lax.min, np.inf)]
    assert_same_gradients(cases, np.round(normal(7, 8, 3, seed=seed)))


def test_a_channels_first_network():
    def network(x, w):
        y = jax.nn.relu(lax.conv(x, w, (1, 1), "SAME") + w[:, 0, :1, :1])
        y = jnp.concatenate([jax.nn.standardize(y, (0, 2, 3)), x], 1)[:, 2:6, 1:]
        y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 1), "SAME")
        return lax.conv(jnp.pad(y, ((0, 0), (0, 0), (1, 0), (0, 2))), w, (1, 1), "SAME").max(2)

    assert_same_gradients([network], normal(2, 4, 7, 6), normal(4, 4, 3, 3) / 4)
