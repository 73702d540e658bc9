"""JAX functions under `ipusim.jit` and `ipusim.pmap`, and tile programs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from ipusim import fp8, tiles
from tests.golden.case import Result, indices, wave

FOUR_TILES = dataclasses.replace(ipusim.target("gc200"), tiles=4)


def called(compiled, *args):
    return Result(compiled.report(*args), compiled.ir(*args), {"result": compiled(*args)})


def jitted(function, *args, target="gc200", batch_argnums=None, **options):
    compiled = ipusim.jit(
        function, target=target, options=ipusim.Options(**options), batch_argnums=batch_argnums
    )
    return called(compiled, *args)


def layers(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def weights(count, width=8):
    return [wave(width, width, phase=n, scale=0.5) for n in range(count)]


def jit_attention():
    def attention(x, w):
        with jax.named_scope("norm"):
            x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        with jax.named_scope("attention"):
            scores = jnp.einsum("bqd,bkd->bqk", x @ w, x) / 4
            return jax.nn.gelu(jax.nn.softmax(scores) @ x)

    return jitted(attention, wave(2, 8, 16), wave(16, 16, scale=0.3), target="bow")


def jit_conv_pool_gradient():
    def loss(kernel, x):
        y = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        window = (1, 2, 2, 1)
        y = lax.reduce_window(jax.nn.relu(y), -jnp.inf, lax.max, window, window, "VALID")
        return jnp.square(lax.reduce_window(y, 0.0, lax.add, window, window, "VALID")).mean()

    return jitted(jax.value_and_grad(loss, (0, 1)), wave(3, 3, 2, 4, scale=0.3), wave(2, 8, 8, 2))


def jit_gather_scatter():
    def lookups(table, ids):
        gradient = jax.grad(lambda table: jnp.square(table[ids]).sum())(table)
        return gradient, table.at[ids].max(0.5), lax.dynamic_slice_in_dim(table, ids[0], 2)

    return jitted(lookups, wave(16, 4), indices(6, below=16))


def jit_scatter_reduce():
    def loss(src, index):
        most = ipusim.scatter_reduce(src, index, size=5, reduction="max")
        return (most * ipusim.scatter_reduce(src, index, size=5, reduction="sum")).sum(), most

    return jitted(jax.grad(loss, has_aux=True), wave(12, 4), indices(12, below=5))


def jit_scan_gradient_recomputed():
    def loss(stack, x):
        return lax.scan(lambda x, w: (jnp.sin(jnp.tanh(x @ w)), None), x, stack)[0].sum()

    return jitted(jax.value_and_grad(loss), np.stack(weights(3)), wave(4, 8), recompute="auto")


def jit_while_and_cond_gradient():
    def function(x):
        trips, x = lax.while_loop(lambda c: c[1].max() < 5, lambda c: (c[0] + 1, c[1] * 2), (0, x))
        return trips, jax.grad(lambda x: lax.cond(trips > 1, jnp.sin, jnp.square, x).sum())(x)

    return jitted(function, wave(8))


def jit_opaque_and_custom_ops():
    quantise = ipusim.custom_op(
        jnp.round,
        name="quantise",
        shape=lambda x: x,
        gradient=lambda operands, result, result_gradient: result_gradient,
        cycles=lambda x: 100 + x.size,
    )

    def function(x):
        gradient = jax.grad(lambda x: jnp.square(quantise(3 * x)).sum())(x)
        return gradient, jnp.cumsum(jnp.sort(x)), x.argmax(), jnp.fft.rfft(x).real

    return jitted(function, wave(16))


def jit_outlined():
    return jitted(layers, weights(12), wave(4, 8))


def jit_without_outlining_in_place_or_patterns():
    options = {"outline": False, "in_place": False, "patterns": "none", "input_layout": "linear"}
    return jitted(layers, weights(12), wave(4, 8), **options)


def jit_matmul_serialization():
    def function(x, w):
        with ipusim.settings(serialize_matmul=("reducing_dim", 2)):
            x = x @ w
        return x @ w

    options = {"matmul_serialization": ("output_channels", 4), "shard_method": "dynamic"}
    return jitted(function, wave(4, 8), wave(8, 8), **options)


def jit_pipelined_inference():
    options = {"ipus_per_replica": 2, "pipeline": True, "device_iterations": 4}
    return jitted(layers, weights(4), wave(8, 8), batch_argnums=1, **options)


def jit_replicas_with_offloaded_weights():
    return jitted(layers, weights(2), wave(8, 8), batch_argnums=1, replicas=2, offload=("weights",))


def jit_ipu_numerics():
    def function(x, large):
        return large * large, (x + 1024) - 1024

    return jitted(function, wave(8, dtype=np.float16), np.float16([300, -2]), numerics="ipu")


def jit_half_partials():
    # A float16 sum that has reached 2048 loses small terms, and a float32 sum keeps them.
    x = np.full((2, 2048), 1 / 64, np.float16)
    x[:, 0] = 2048
    ones = np.ones((2048, 2), np.float16)
    return jitted(lambda x, y: x @ y - 2048, x, ones, numerics="ipu", partials="float16")


def jit_stochastic_rounding():
    # The share that rounds up is a quarter, whatever the random bits.
    def share(x):
        return jnp.round(20 * (x + 2.0**-12 > 1).mean()) / 20

    x = np.ones(20_000, np.float16)
    return jitted(share, x, numerics="ipu", stochastic_rounding=True, seed=1)


def jit_floating_point_checks():
    options = ipusim.Options(numerics="ipu", floating_point_checks=True)
    checked = ipusim.jit(lambda x: jnp.exp(x) - 1, options=options)
    with pytest.raises(ipusim.Error, match=r"exp at .* overflowed float16"):
        checked(np.float16([1, 12]))
    return called(checked, np.float16([1, 2]))


def jit_fp8():
    def product(a, b, scale):
        return fp8.matmul(fp8.cast_to(a, "143", scale), fp8.cast_to(b, "152", scale), -2 * scale)

    return jitted(product, wave(4, 32), wave(32, 4), np.int32(2), target="c600", numerics="ipu")


def jit_tiled_execution():
    def function(table, ids, w):
        return (table[ids] @ w).sum(0)

    args = wave(32, 64), indices(16, below=32), wave(64, 8)
    return jitted(function, *args, target=FOUR_TILES, execution="tiled")


def jit_out_of_memory():
    options = ipusim.Options(available_memory_proportion=0.2)
    compiled = ipusim.jit(lambda q, k: jnp.exp(q @ k.T) @ k, target="gc2", options=options)
    shapes = [jax.ShapeDtypeStruct((rows, 64), jnp.float16) for rows in (32768, 8192)]
    return Result(compiled.report(*shapes), compiled.ir(*shapes))


def pmap_collectives():
    def function(x):
        ring = [(n, (n + 1) % 4) for n in range(4)]
        return (
            x - lax.pmean(x, "i"),
            lax.all_gather(x[0], "i"),
            lax.psum_scatter(x, "i"),
            lax.all_to_all(x, "i", 0, 0),
            lax.ppermute(x, "i", ring) * lax.axis_index("i"),
        )

    return called(ipusim.pmap(function, "i"), wave(4, 4))


def pmap_gradient_on_more_replicas_than_devices():
    def step(w, x):
        return lax.pmean(jax.grad(lambda w: layers(w, x).sum())(w), "i")

    options = ipusim.Options(merge_collectives=True)
    mapped = ipusim.pmap(step, "i", in_axes=(None, 0), options=options, target="pod16")
    return called(mapped, weights(2, 4), wave(8, 2, 4))


def tiles_program():
    where = (0, 7, 900)

    @tiles.custom_vertex(cycles=lambda x, scale: 100 + 3 * x.size)
    def scaled_tanh(x, scale):
        return scale * jnp.tanh(x)

    def function(x):
        x = tiles.tile_put_sharded(x, where)
        neighbours = tiles.tile_gather(x, (1, 2, 0), where)
        x, neighbours, start = tiles.ipu_cycle_count(x, neighbours)
        total = tiles.tile_map(scaled_tanh, tiles.tile_map(lax.add_p, x, neighbours), scale=2.0)
        total, end = tiles.ipu_cycle_count(total)
        return total.array, (end.array - start.array)[:, 0]

    return jitted(function, wave(3, 64))


PROGRAMS = [
    jit_attention,
    jit_conv_pool_gradient,
    jit_gather_scatter,
    jit_scatter_reduce,
    jit_scan_gradient_recomputed,
    jit_while_and_cond_gradient,
    jit_opaque_and_custom_ops,
    jit_outlined,
    jit_without_outlining_in_place_or_patterns,
    jit_matmul_serialization,
    jit_pipelined_inference,
    jit_replicas_with_offloaded_weights,
    jit_ipu_numerics,
    jit_half_partials,
    jit_stochastic_rounding,
    jit_floating_point_checks,
    jit_fp8,
    jit_tiled_execution,
    jit_out_of_memory,
    pmap_collectives,
    pmap_gradient_on_more_replicas_than_devices,
    tiles_program,
]
