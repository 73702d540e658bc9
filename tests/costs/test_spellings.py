"""One computation has one cost, and keeps the values of the user's own code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped

import ipusim
from tests.costs.spellings import FAMILIES

LARGE = (32, 128, 1024)


def shapes(shape=LARGE, dtype="float16"):
    vector, key = Shaped(shape[-1:], dtype), jax.eval_shape(jax.random.key, 0)
    rest = {"scale": vector, "shift": vector, "key": key, "labels": Shaped(shape[:-1], "int32")}
    return Shaped(shape, dtype), rest


def forward_and_backward(spelling):
    def both(x, rest, gradient):
        y, pull_back = jax.vjp(lambda x: spelling(x, rest), x)
        return y, pull_back(gradient)

    return both


def report(function, *arguments, **options):
    return ipusim.jit(function, options=ipusim.Options(**options)).report(*arguments)


def assert_alike(reports, factor=1.5):
    cycles = [each.cycles for each in reports]
    assert max(cycles) <= factor * min(cycles), cycles


@pytest.mark.parametrize("name", FAMILIES)
def test_spellings_are_recognised_and_cost_alike(name):
    reports = [report(spelling, *shapes()) for spelling in FAMILIES[name]]
    assert [each.library_ops for each in reports] == [(name,)] * len(reports)
    assert_alike(reports)


@pytest.mark.parametrize("name", FAMILIES)
def test_so_are_the_gradients_that_jax_writes(name):
    reports = [
        report(forward_and_backward(f), *shapes(), jax.eval_shape(f, *shapes()))
        for f in FAMILIES[name]
    ]
    assert all(f"{name}_grad" in each.library_ops for each in reports)
    assert_alike(reports)


@pytest.mark.parametrize("name", ["cross_entropy", "dropout", "gelu", "layer_norm", "relu"])
def test_and_those_of_a_mean(name):
    def loss(spelling):
        return jax.value_and_grad(lambda x, rest: spelling(x, rest).astype("float32").mean())

    reports = [report(loss(spelling), *shapes()) for spelling in FAMILIES[name]]
    assert all(f"{name}_grad" in each.library_ops for each in reports)
    assert_alike(reports)


@pytest.mark.parametrize("name", ["dropout", "elu", "relu"])
def test_and_those_in_a_scan(name):
    def loss(spelling):
        def scanned(weights, x, rest):
            keys = jax.random.split(rest["key"], len(weights))
            layer = lambda x, own: (spelling(x @ own[0], {"key": own[1]}), None)  # noqa: E731
            return jax.lax.scan(layer, x, (weights, keys))[0].sum()

        return jax.grad(scanned)

    arguments = Shaped((4, 256, 256), "float16"), *shapes((8192, 256))
    reports = [report(loss(spelling), *arguments) for spelling in FAMILIES[name]]
    assert all(f"{name}_grad" in each.library_ops for each in reports)
    assert_alike(reports, 1.1)


@pytest.mark.parametrize("name", FAMILIES)
def test_values_and_gradients_are_those_of_jax(name):
    generator = np.random.default_rng(0)
    x, scale, shift = (generator.normal(size=s).astype("float32") for s in [(3, 5, 8), 8, 8])
    rest = {"scale": scale, "shift": shift, "labels": generator.integers(0, 8, (3, 5))}
    rest["key"], spelling = jax.random.key(1), FAMILIES[name][-1]
    gradient = generator.normal(size=jax.eval_shape(spelling, x, rest).shape).astype("float32")
    both = forward_and_backward(spelling)
    found, wanted = (jit(both)(x, rest, gradient) for jit in (ipusim.jit, jax.jit))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [("dropout", 2, 2), ("softmax", 10, 9), ("gelu", 8, 15), ("layer_norm", 10, 20)],
)
def test_cycles_a_vector_are_about_the_librarys(name, forward, backward):
    arguments = shapes((64, 512, 1024))
    vectors = arguments[0].size / 4 / 1472
    both = report(forward_and_backward(FAMILIES[name][0]), *arguments, arguments[0]).cycles_by("op")
    assert both[name] / vectors == pytest.approx(forward, rel=0.3)
    assert both[f"{name}_grad"] / vectors == pytest.approx(backward, rel=0.3)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: jnp.exp(x) / jnp.exp(2 * x).sum(-1, keepdims=True),
        lambda x: x * jnp.sin(x),
        lambda x: jnp.maximum(x, x * x),
        lambda x: x - x.mean(-1, keepdims=True),
    ],
)
def test_other_functions_are_not_taken_for_library_ops(near_miss):
    assert report(near_miss, shapes()[0]).library_ops == ()


def test_without_patterns_a_program_costs_what_is_written():
    spelt, whole = (report(jax.nn.softmax, shapes()[0], patterns=p) for p in ("none", "default"))
    assert spelt.library_ops == ()
    assert spelt.cycles > 2 * whole.cycles


@pytest.mark.parametrize(
    "spellings",
    [
        [lambda x: x**2, lambda x: x**2.0, lambda x: x * x, jnp.square],
        [lambda x: x / 8, lambda x: x * 0.125, lambda x: x / jnp.full((), 8, x.dtype)],
        [jnp.sqrt, lambda x: x**0.5],
        [jax.lax.rsqrt, lambda x: x**-0.5, lambda x: 1 / jnp.sqrt(x)],
        [jnp.exp2, lambda x: 2.0**x],
        [lambda x: x.astype("uint32") >> 3, lambda x: x.astype("uint32") // 8],
        [lambda x: x * x, lambda x: jnp.einsum("abc,abc->abc", x, x)],
        [
            lambda x: jax.nn.softmax(x, where=x[0] > 0),
            lambda x: jax.nn.softmax(jnp.where(x[0] > 0, x, -1e4)),
        ],
        [lambda x: 1 / x, lambda x: x**-1, jnp.reciprocal],
    ],
)
def test_arithmetic(spellings):
    assert_alike([report(spelling, shapes()[0]) for spelling in spellings])


def test_lookups():
    spellings = [
        lambda table, ids: table[ids],
        lambda table, ids: jnp.take(table, ids, 0, mode="clip"),
        lambda table, ids: jax.vmap(lambda id: table[id])(ids),
        lambda table, ids: jax.vmap(lambda id: jax.lax.dynamic_index_in_dim(table, id))(ids),
    ]
    arguments = Shaped((30000, 512), "float16"), Shaped((2048,), "int32")
    assert_alike([report(spelling, *arguments) for spelling in spellings])


def trained(layer, x, key=False):
    def loss(w, x, key=None):
        return (layer(x * w, key) * w).astype("float32").mean()

    trainer = ipusim.Trainer(loss if key else lambda w, x: loss(w, x), ipusim.optimizers.SGD(0.1))
    return trainer.report(Shaped((), x.dtype), x)


def test_dropout_keeps_no_mask():
    def layers(x, key, count):
        for number in range(count):
            x = FAMILIES["dropout"][0](x, {"key": jax.random.fold_in(key, number)})
        return x

    x = shapes()[0]
    few, many = (trained(lambda x, key, n=n: layers(x, key, n), x, key=True) for n in (2, 10))
    assert many.library_ops == ("dropout", "dropout_grad")
    assert (many.total_bytes - few.total_bytes) / 8 < x.size / 8  # less than a bit an element


def test_gelu_keeps_one_tensor():
    def layers(x, key, count):
        for _ in range(count):
            x = jax.nn.gelu(jnp.roll(x, 1, 0))
        return x

    x = shapes()[0]
    few, many = (trained(lambda x, key, n=n: layers(x, key, n), x).total_bytes for n in (2, 10))
    assert (many - few) / 8 == pytest.approx(2 * x.size, rel=0.2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.jit])
def test_ops_are_found_in_the_gradient_of_a_scan(wrap):
    def loss(weights, x):
        layer = wrap(lambda x, w: (jax.nn.gelu(jax.nn.softmax(x @ w) @ w) @ w, None))
        return jax.lax.scan(layer, x, weights)[0].sum()

    found = report(jax.grad(loss), Shaped((3, 256, 256), "float32"), Shaped((64, 256), "float32"))
    assert set(found.library_ops) == {"gelu", "gelu_grad", "softmax", "softmax_grad"}
