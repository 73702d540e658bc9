"""Costs of ordinary JAX functions, through the public report."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import ipusim

ONE_TILE = dataclasses.replace(ipusim.target("bow"), tiles=1)


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def report(function, *arguments, target="gc200", **options):
    return ipusim.jit(function, target=target, options=ipusim.Options(**options)).report(*arguments)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def convolve(x, kernel):
    return lax.conv(x, kernel, (2,) * (x.ndim - 2), "SAME")


def gradient(function, *argnums):
    return jax.grad(lambda *xs: jnp.square(function(*xs)).sum(), argnums or 0)


MATRIX, INDICES = shaped(96, 96), shaped(50, dtype="int32")
PLANNED = {
    "broadcasts": (lambda x, y: x * y[:, None] + y, MATRIX, shaped(96)),
    "integers": (lambda i: (i[:, None] @ i[None]) // 3 % 5 << 1, INDICES),
    "slices": (lambda x: jnp.concatenate([x[::2, ::-1], jnp.pad(x[:4, 1:], 1)[:, 1:]]), MATRIX),
    "windows": (lambda x, i: x.at[i[0]].set(lax.dynamic_index_in_dim(x, i[1])[0]), MATRIX, INDICES),
    "points": (gradient(lambda x, i: x[i, i]), MATRIX, INDICES),
    "batched lookups": (gradient(jax.vmap(jnp.take, (0, None))), MATRIX, INDICES),
    "scatter mean": (
        functools.partial(ipusim.scatter_reduce, size=9, reduction="mean"),
        shaped(50, 7),
        INDICES,
    ),
    "argmax": (lambda x: (x.argmax(0), x.argmin()), MATRIX),
    "pooling": (gradient(max_pool), shaped(2, 9, 9, 3)),
    "1-d convolution": (gradient(convolve, 0, 1), shaped(2, 3, 99), shaped(5, 3, 7)),
    "3-d convolution": (gradient(convolve, 0, 1), shaped(1, 3, 9, 9, 9), shaped(5, 3, 3, 3, 3)),
    "empty operands": (lambda x, y: (x @ x.T + y, x.sum(1), x * 2), shaped(96, 0), MATRIX),
}
ROUGH = {
    "sort": lambda x: jnp.sort(x, axis=0),
    "top_k": lambda x: lax.top_k(x, 3),
    "cumsum": jnp.cumsum,
    "cholesky": jnp.linalg.cholesky,
    "triangular_solve": lambda x: lax.linalg.triangular_solve(x, x),
    "lu": lax.linalg.lu,
    "eigh": jnp.linalg.eigh,
    "fft": jnp.fft.fft2,
    "lgamma": lax.lgamma,
    "random_bits": lambda x: jax.random.bits(jax.random.key(x[0, 0].astype(int)), x.shape),
}


@pytest.mark.parametrize("name", PLANNED)
def test_planned_ops_cost_something_on_any_number_of_tiles(name):
    many, one = (report(*PLANNED[name], target=target) for target in ("bow", ONE_TILE))
    assert many.rough_ops == ()
    assert min(many.compute_cycles, one.compute_cycles) > 0
    assert many.flops == one.flops


@pytest.mark.parametrize("name", ROUGH)
def test_other_ops_are_marked_rough_and_cost_more_when_larger(name):
    small, large = (report(ROUGH[name], shaped(size, size)) for size in (64, 2048))
    assert name in small.rough_ops
    assert 0 < small.rough_cycles < large.rough_cycles


def test_adding_1024_floats_takes_what_bow_takes():
    assert report(jnp.add, shaped(1024), shaped(1024), target=ONE_TILE).cycles == pytest.approx(
        1815, rel=0.05
    )


def test_halves_are_faster_than_floats_and_division_slower_than_addition():
    half, single = shaped(4096, 4096, dtype="float16"), shaped(4096, 4096)
    add = report(jnp.add, single, single).cycles
    assert report(jnp.add, half, half).cycles == pytest.approx(add / 2, rel=0.05)
    assert report(jnp.divide, single, single).cycles > 3 * add


def test_a_broadcast_operand_is_not_stored_whole():
    x = shaped(4096, 4096)
    scaled = report(lambda x: x * 2, x)
    biased = report(lambda x, bias: x + jnp.broadcast_to(bias, x.shape), x, shaped(4096, 1))
    assert biased.peak_tile_bytes < 1.1 * scaled.peak_tile_bytes


def test_the_spelling_of_a_lookup_does_not_change_its_cost():
    table, indices = shaped(512, 64), shaped(1024, dtype="int32")
    indexed = report(lambda table, i: table[i], table, indices).cycles
    assert report(functools.partial(jnp.take, axis=0), table, indices).cycles == indexed
    assert report(lambda t, i: t[i], table, shaped(1024, dtype="uint32")).cycles == indexed

    updates = shaped(1024, 64)
    summed = report(functools.partial(jax.ops.segment_sum, num_segments=512), updates, indices)
    added = report(lambda x, i: jnp.zeros(table.shape).at[i].add(x), updates, indices)
    reduced = report(functools.partial(ipusim.scatter_reduce, size=512), updates, indices)
    assert summed.cycles == added.cycles == reduced.cycles


def test_the_order_of_a_convolutions_axes_does_not_change_its_cost():
    def cycles(names, x, kernel):
        layer = functools.partial(
            lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=names
        )
        return report(gradient(layer, 0, 1), shaped(*x), shaped(*kernel)).cycles_by("op")["conv"]

    first = cycles(("NCHW", "OIHW", "NCHW"), (4, 64, 28, 28), (96, 64, 3, 3))
    assert cycles(("NHWC", "HWIO", "NHWC"), (4, 28, 28, 64), (3, 3, 64, 96)) == first


def test_linear_inputs_cost_more_than_planned_ones():
    x = shaped(1024, 1024, dtype="float16")
    assert report(jnp.matmul, x, x, input_layout="linear").cycles > report(jnp.matmul, x, x).cycles


def test_rows_that_end_within_a_word_are_slow_to_multiply():
    def cycles(depth):
        x, y = shaped(4096, depth, dtype="float16"), shaped(depth, 64, dtype="float16")
        return report(lambda x, y: jnp.exp(x) @ y, x, y).cycles

    assert cycles(729) > 2 * cycles(736)
