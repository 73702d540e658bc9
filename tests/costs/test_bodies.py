"""Nothing costs zero by default: bodies, callbacks, and types that the chip lacks."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shaped
from jax.experimental import pallas
from jax.sharding import PartitionSpec

import ipusim

SQUARE = Shaped((512, 512), "float32")


def report(function, *arguments):
    options = ipusim.Options(when_out_of_memory="ignore")
    return ipusim.jit(function, options=options).report(*(arguments or [SQUARE]))


def products(x):
    return jax.lax.fori_loop(0, 20, lambda _, y: y @ x, x)


def mapped(function):
    mesh = jax.make_mesh((1,), ("all",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())


def through_a_ref(x):
    ref = jax.new_ref(x)

    def trip(_, carried):
        ref[...] = ref[...] @ x

    jax.lax.fori_loop(0, 20, trip, None)
    return ref[...]


def in_pallas(x):
    def kernel(source, result):
        result[...] = products(source[...])

    return pallas.pallas_call(kernel, out_shape=x, interpret=True)(x)


def as_a_solver(x):
    return jax.lax.custom_linear_solve(lambda y: y, x, lambda _, y: products(y))


@pytest.mark.parametrize("wrapped", [mapped(products), through_a_ref, in_pallas, as_a_solver])
def test_a_body_costs_what_its_ops_do(wrapped):
    found, plain = report(wrapped), report(products)
    assert found.flops >= plain.flops
    assert found.cycles == pytest.approx(plain.cycles, rel=0.4)


def test_a_body_cannot_hide_an_overflow():
    tall = Shaped((32768, 8), "float32")
    assert report(mapped(lambda x: jnp.sin(x @ x.T) @ x), tall).verdict == "overflows"


def test_a_callback_moves_its_bytes():
    called = report(lambda x: jax.pure_callback(lambda y: y, x, x + 1) + 1)
    assert called.host_bytes == 2 * report(lambda x: x + 2).host_bytes


@pytest.mark.parametrize(("dtype", "like"), [("bfloat16", "float32"), ("int8", "float16")])
def test_an_absent_type_is_costed_as_what_would_run(dtype, like):
    found, real = (report(lambda x: x @ x, Shaped((2048, 2048), each)) for each in (dtype, like))
    assert 0.9 * real.cycles < found.cycles < 1.5 * real.cycles
    assert any(dtype in note for note in found.notes)
    assert not real.notes
