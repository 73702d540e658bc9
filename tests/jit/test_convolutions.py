"""The host's own forms of convolution and pooling give JAX's values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ipusim
from ipusim._core.runner import Runner
from ipusim.lowering.xla.host_passes import activations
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


@pytest.mark.parametrize(("width", "padding"), [(32, (1, 1)), (33, (1, 0)), (31, (1, 1))])
def test_a_convolution_with_few_channels(width, padding):
    def convolution(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), [(0, 1), padding]) / 50

    assert_same_gradients([convolution], normal(2, 12, 24, width), normal(16, 12, 2, 3))


def residual_loss(kernels, x):
    for w in kernels:
        x = x + jnp.tanh(lax.conv(x, w, (1, 1), "SAME"))
    return jnp.mean(x * x)


KERNELS, IMAGES = [normal(8, 8, 3, 3, seed=n) / 9 for n in range(3)], normal(4, 8, 32, 32)


def test_fences_change_the_graph_and_not_the_values():
    gradient = jax.grad(residual_loss)
    compiled = ipusim.jit(gradient)
    prepared = compiled.inspect(KERNELS, IMAGES)
    assert {len(op.inputs) for op in prepared.runnable.ops() if op.kind == "fence"} == {1, 2}
    assert not any(op.kind == "fence" for op in prepared.program.ops())
    assert_trees_close(compiled(KERNELS, IMAGES), gradient(KERNELS, IMAGES))
    both = np.stack([IMAGES, -IMAGES])
    fenced, plain = (jax.vmap(f, (None, 0)) for f in (ipusim.jit(residual_loss), residual_loss))
    assert_trees_close(
        *(jax.grad(lambda k, f=f: f(k, both).sum())(KERNELS) for f in (fenced, plain))
    )


def test_a_runner_reuses_the_memory_of_activations(monkeypatch):
    monkeypatch.setattr(activations, "REUSED_BYTES", 2**16)
    prepared = ipusim.Trainer(residual_loss, optax.sgd(0.5)).inspect(KERNELS, IMAGES)
    assert len(prepared.runnable_in_place.main.inputs) > len(prepared.runnable.main.inputs)
    runner, expected = Runner(prepared), KERNELS
    for name, (shape, dtype) in runner.variables.items():
        runner.write(name, KERNELS[int(name)] if name.isdigit() else np.zeros(shape, dtype))
    for images in (IMAGES, -2 * IMAGES):
        runner.run(dict.fromkeys(runner.streams, images))
        slopes = jax.grad(residual_loss)(expected, images)
        expected = [w - slope / 2 for w, slope in zip(expected, slopes, strict=True)]
    assert_trees_close([runner.read(name) for name in "012"], expected)


def test_an_infinity_reaches_only_the_positions_that_read_it():
    def convolution(x, w):
        return lax.conv(x, w, (1, 1), "SAME")

    x, w = normal(2, 16, 32, 32), normal(16, 16, 3, 3)
    x[0, 0, 5, 5] = np.inf
    y = ipusim.jit(convolution)(x, w)
    assert np.array_equal(np.isinf(y), np.isinf(convolution(x, w))) and not np.isnan(y).any()


def test_what_speeds_up_the_host_stays_out_of_an_enclosing_program():
    kernels, x = [normal(16, 16, 3, 3)] * 2, normal(2, 16, 32, 32)
    inner = ipusim.jit(jax.grad(residual_loss))
    program = ipusim.jit(lambda kernels, x: inner(kernels, x)).inspect(kernels, x).program
    assert not any("barrier" in op.title for op in program.ops())
