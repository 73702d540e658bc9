import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipusim


def errors(function, *operands, target="gc200", **options):
    """With float and with half partials, relative to the size of the exact result."""
    exact = np.asarray(function(*(x.astype(np.float32) for x in operands)))
    for partials in ("float32", "float16"):
        chosen = ipusim.Options(numerics="ipu", partials=partials, **options)
        result = ipusim.jit(function, target=target, options=chosen)(*operands)
        assert result.dtype == np.float16
        yield np.linalg.norm(np.asarray(result, np.float32) - exact) / np.linalg.norm(exact)


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float16) for shape in shapes]


@pytest.mark.parametrize("execution", ["fused", "tiled"])
def test_half_partials_give_a_larger_bounded_error_on_a_long_matmul(execution):
    full, half = errors(jnp.matmul, *random((16, 8192), (8192, 16)), execution=execution)
    assert full < 2**-11
    assert 1.2 * full < half < 0.01


def test_the_error_depends_on_how_the_plan_cuts_the_depth():
    one_tile = dataclasses.replace(ipusim.target("gc200"), tiles=1)
    operands = random((16, 4096), (4096, 16))
    assert [*errors(jnp.matmul, *operands, target=one_tile)][1] > 2 * [
        *errors(jnp.matmul, *operands)
    ][1]


def test_on_one_tile_the_total_is_stored_after_every_16_products():
    one_tile = dataclasses.replace(ipusim.target("gc200"), tiles=1)
    a, b = (np.round(x * 16) for x in random((8, 70), (70, 8)))
    total = np.zeros((8, 8), np.float16)
    for k in range(0, 70, 16):
        total = (total + a[:, k : k + 16].astype("f4") @ b[k : k + 16].astype("f4")).astype("f2")
    options = ipusim.Options(numerics="ipu", partials="float16")
    np.testing.assert_array_equal(
        ipusim.jit(jnp.matmul, target=one_tile, options=options)(a, b), total
    )


def grouped_convolution(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (2, 1), "SAME", feature_group_count=2)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (grouped_convolution, [(2, 300, 5, 4), (6, 150, 3, 3)]),
        (lambda a, b: jnp.einsum("kgmj,jngk->gmn", a, b), [(20, 2, 9, 30), (30, 7, 2, 20)]),
    ],
)
def test_half_partials_in_other_contractions(function, shapes):
    full, half = errors(function, *random(*shapes))
    assert full < half < 0.005


def test_half_partials_act_without_ipu_numerics():
    a, b = np.random.default_rng(0).normal(size=(2, 16, 2048)).astype(np.float16)

    def error(partials):
        product = ipusim.jit(lambda a, b: a @ b.T, options=ipusim.Options(partials=partials))(a, b)
        return np.abs(product - a.astype(np.float32) @ b.T.astype(np.float32)).mean()

    assert 1.2 * error("float32") < error("float16") < 0.1


@pytest.mark.parametrize(
    ("name", "value"),
    [("partials", "float16"), ("stochastic_rounding", True), ("half_overflow", "nan")],
)
def test_options_for_halves_say_that_they_leave_float32_alone(name, value):
    product = ipusim.jit(lambda x: x @ x, options=ipusim.Options(**{name: value}))
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        assert product(np.ones(4097, np.float32)) == 4097
