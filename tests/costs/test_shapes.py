"""Costs have no cliffs, over families of shapes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped

import ipusim

ROWS = (1, 2, 3, 5, 10, 16, 33, 64, 128)


def reports(function, shapes, dtype):
    jitted = ipusim.jit(function)
    return [jitted.report(*(Shaped(shape, dtype) for shape in each)) for each in shapes]


def assert_never_falls(values, slack):
    for smaller, larger in itertools.combinations(values, 2):
        assert smaller <= slack * larger, values


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("weight", [(768, 50257), (4096, 4096), (11008, 4096), (1024, 32000)])
def test_fewer_rows_through_a_wide_product_need_no_more(weight, dtype):
    found = reports(jnp.matmul, [((rows, weight[0]), weight) for rows in ROWS], dtype)
    assert_never_falls([each.peak_tile_bytes for each in found], 1.25)
    assert_never_falls([each.cycles for each in found], 1.25)


@pytest.mark.parametrize("function", [jax.nn.softmax, jax.nn.gelu, jax.nn.standardize, jnp.sum])
@pytest.mark.parametrize("seed", range(3))
def test_more_rows_take_no_less_time(function, seed):
    generator = np.random.default_rng(seed)
    width, rows = int(generator.integers(16, 4096)), np.sort(generator.integers(1, 8192, 6))
    found = reports(function, [[(int(count), width)] for count in rows], "float16")
    assert_never_falls([each.cycles for each in found], 1.5)


def test_a_sum_over_rows_has_no_step_at_4096():
    found = reports(lambda x: x.sum(0), [[(rows, 4096)] for rows in (4095, 4096, 4100)], "float16")
    cycles = [each.cycles for each in found]
    assert max(cycles) < 1.3 * min(cycles)
