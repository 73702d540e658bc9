import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from ipusim import fp8

IPU = ipusim.Options(numerics="ipu")


def random(shape, dtype):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32).astype(dtype)


@pytest.mark.parametrize(("name", "least", "most"), [("143", 2**-10, 240), ("152", 2**-17, 57344)])
def test_casts_scale_and_keep_to_the_range(name, least, most):
    def round_trip(x, scale, overflow):
        return fp8.cast_from(fp8.cast_to(x, name, scale, overflow), np.float32, -scale)

    x = np.float32([least / 4, least, 1.01, most * 1.01, -2 * most]) / 8
    for run in (round_trip, ipusim.jit(round_trip, options=IPU, static_argnums=2)):
        np.testing.assert_array_equal(run(x, 3, "saturate") * 8, [0, least, 1, most, -most])
        np.testing.assert_array_equal(run(x, 3, "nan") * 8, [0, least, 1, most, np.nan])


def test_a_plain_cast_follows_the_overflow_option():
    cast = ipusim.jit(lambda x: x.astype(fp8.float8_143), options=IPU)
    assert cast(np.float32([1000, -1000])).astype(np.float32).tolist() == [240, -240]


@pytest.mark.parametrize(
    "options", [{}, {"numerics": "ipu"}, {"numerics": "ipu", "execution": "tiled"}]
)
def test_products_of_mixed_formats_with_a_scale_that_arrives_at_run_time(options):
    def products(a, b, x, kernel, scale):
        return fp8.matmul(a, b, scale), fp8.conv(x, kernel, scale, padding="SAME")

    # Unscaled, these products lie far beyond float16.
    a, x = (fp8.cast_to(random(shape, "f4"), "143", 5) for shape in [(2, 5, 100), (1, 40, 6)])
    b, kernel = (fp8.cast_to(random(shape, "f4"), "152", 12) for shape in [(100, 3), (2, 40, 3)])
    run = ipusim.jit(products, target="c600", options=ipusim.Options(**options))
    wide = [operand.astype(np.float32) for operand in (a, b, x, kernel)]
    exact = wide[0] @ wide[1], jax.lax.conv(*wide[2:], (1,), "SAME")
    for result, expected in zip(run(a, b, x, kernel, -17), exact, strict=True):
        assert result.dtype == np.float16
        np.testing.assert_allclose(result, expected * 2.0**-17, atol=0.03)


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 1, 3, 4), (5, 4, 2))])
def test_matmul_broadcasts_as_numpy_does(shapes):
    a, b = (random(shape, fp8.float8_143) for shape in shapes)
    np.testing.assert_allclose(fp8.matmul(a, b), a.astype("f4") @ b.astype("f4"), rtol=1e-3)


@pytest.mark.parametrize("product", [fp8.matmul, fp8.conv, jnp.matmul])
def test_products_are_refused_on_a_target_without_fp8(product):
    x = random((2, 2, 2), fp8.float8_143)
    with pytest.raises(ipusim.Error, match=r"'gc200' has no FP8.*c600"):
        ipusim.jit(product)(x, x)


def test_a_scale_out_of_range():
    def cast(x, scale):
        return fp8.cast_to(x, "143", scale)

    x = np.zeros(2, np.float32)
    for run in (cast, ipusim.jit(cast)):
        for scale in (-32, 31):
            assert not run(x, scale).astype(np.float32).any()
        for scale in (-33, 32):
            with pytest.raises(ipusim.Error, match="out of range"):
                run(x, scale)
    unchecked = ipusim.jit(cast, options=ipusim.Options(check_fp8_scale=False))
    assert np.isnan(unchecked(x, 32).astype(np.float32)).all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: fp8.cast_to(x, "134"), '"143" and "152"'),
        (lambda x: fp8.cast_to(x, "143", 0.5), "one integer"),
        (lambda x: fp8.cast_to(x, "143", overflow="inf"), "saturate"),
        (lambda x: fp8.matmul(x, x), "lhs must be FP8"),
        (lambda x: fp8.cast_from(fp8.cast_to(x, "152"), np.int32), "float16 or float32"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(ipusim.Error, match=message):
        attempt(np.ones(2, np.float32))


def test_products_of_other_float8_formats_are_refused_too():
    x = jnp.ones((2, 2), jnp.float8_e4m3fn)
    with pytest.raises(ipusim.Error, match="no FP8"):
        ipusim.jit(jnp.matmul)(x, x)
