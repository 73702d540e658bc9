"""TessellateIPU's primitives and conventions, against NumPy."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from numpy.testing import assert_allclose, assert_array_equal

import ipusim
import ipusim.tessellate_ipu as tess
from ipusim.tessellate_ipu import tile_map, tile_put_sharded

TILES = (3, 0, 700)
A, B = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 8)).astype(np.float32)


def mapped(primitive, *arrays, **params):
    def program(*arrays):
        return tile_map(primitive, *(tile_put_sharded(x, TILES) for x in arrays), **params)

    return ipusim.jit(program)(*arrays)


def cycles(work):
    def program(x):
        x, start = tess.ipu_cycle_count(tile_put_sharded(x, TILES))
        return tess.ipu_cycle_count(work(x))[1].array - start.array

    return int(ipusim.jit(program)(np.ones((3, 1024), np.float32))[0, 0])


@pytest.mark.parametrize(
    ("primitive", "operands", "expected"),
    [
        (tess.lax.sqrt_inplace_p, [A], np.sqrt(A)),
        (tess.lax.sub_inplace_p, [A, B], A - B),
        (tess.lax.scaled_add_p, [A, B, A[:, :1]], A + B * A[:, :1]),
        (tess.lax.scaled_sub_p, [A, B, A[:, :1]], A - B * A[:, :1]),
        (lax.select_n_p, [A > 1, A, B], np.where(A > 1, A, B)),
    ],
)
def test_values(primitive, operands, expected):
    result = mapped(primitive, *operands)
    assert result.tiles == TILES
    assert_allclose(result, expected, atol=1e-6)


def test_the_select_of_ipusim_tiles_keeps_the_order_of_jax():
    operands = [tile_put_sharded(x, TILES) for x in (A > 1, A, B)]
    assert_array_equal(ipusim.tiles.tile_map(lax.select_n_p, *operands), np.where(A > 1, B, A))


def test_a_quarter_turn():
    first, second = mapped(tess.lax.rotation2d_p, np.float32([[0, 1]] * 3), A, B)
    assert_array_equal([first, second], [-B, A])


def test_a_scatter_needs_no_jaxpr():
    indices = np.int32([[[1], [1], [4]]] * 3)
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    result = mapped(
        lax.scatter_add_p, A, indices, B[:, :3], dimension_numbers=numbers, update_jaxpr=None
    )
    expected = A.copy()
    np.add.at(expected, (slice(None), [1, 1, 4]), B[:, :3])
    assert_allclose(result, expected, rtol=1e-6)


def test_arrays_made_on_tiles():
    @ipusim.jit
    def program():
        counted = tile_map(lax.iota_p, dtype=np.int32, shape=(4,), dimension=0, tiles=TILES)
        filled = tess.lax.tile_fill((2, 2), 7, np.float16, TILES)
        return counted, filled, tess.lax.tile_sharded_identity(np.float32, TILES)

    counted, filled, identity = program()
    assert_array_equal(counted, [np.arange(4)] * 3)
    assert_array_equal(filled, np.full((3, 2, 2), 7, np.float16), strict=True)
    assert_array_equal(identity, np.eye(3))


def test_only_a_copy_that_is_asked_for_costs_cycles():
    idle = cycles(lambda x: tess.tile_gather(x, range(3), TILES))
    assert idle == tess.core.ipu_cycle_count_overhead()
    copied = cycles(lambda x: tess.tile_gather(x, range(3), TILES, copy=True))
    assert cycles(tess.lax.tile_copy) == copied > idle + 256


def test_options_without_effect_say_so():
    with pytest.warns(ipusim.IpusimWarning, match="sync=True"):
        assert_array_equal(mapped(lax.neg_p, A, sync=True), -A)
    with pytest.warns(ipusim.IpusimWarning, match="ipu_vertex_type"):
        kind = tess.lax.IpuConvVertexType.ConvPartialHMAC
        numbers = (([0], [0]), ([], []))
        result = mapped(lax.dot_general_p, A, B, dimension_numbers=numbers, ipu_vertex_type=kind)
    assert_allclose(result, (A * B).sum(axis=1), rtol=1e-6)


def test_tiles_must_be_those_of_the_operands():
    with pytest.raises(ipusim.Error, match="not those of its operands"):
        mapped(lax.neg_p, A, tiles=(0, 1, 2))


def test_a_cpp_vertex_is_refused():
    registered = Primitive("mine")
    tess.core.register_ipu_tile_primitive(registered, print)
    declared = tess.declare_ipu_tile_primitive("Mine<{x}>", gp_filename="mine.cpp")(print)
    created = tess.create_ipu_tile_primitive("mine", "Mine", inputs=["x"], outputs={"y": 0})
    for vertex in (registered, declared, created):
        with pytest.raises(ipusim.Error, match="custom_vertex"):
            mapped(vertex, A)


def test_distributions():
    @ipusim.jit
    def program():
        return (
            tess.lax.tile_random_uniform(TILES, 4000, np.float32, offset=1, scale=4),
            tess.lax.tile_random_uniform(TILES, 4000, np.int32, offset=-2, scale=5),
            tess.lax.tile_random_normal(TILES, 4000, np.float16, mean=3, stddev=2),
        )

    floats, integers, normal = (np.asarray(x, float) for x in program())
    assert_allclose([floats.min(), floats.max(), floats.mean()], [-1, 3, 1], atol=0.06)
    assert set(integers.ravel()) == {-2, -1, 0, 1, 2}
    assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.1)


@pytest.mark.parametrize("jit", [ipusim.jit, jax.jit])
def test_draws_differ_by_tile_trip_and_call_and_follow_the_seeds(jit):
    def trip(*_):
        return None, tess.lax.tile_random_normal(TILES, 2, np.float32).array

    draw = jit(lambda: lax.scan(trip, None, length=2)[1])
    seeds = jit(lambda: tess.lax.tile_get_hw_seeds(TILES))()
    first, second = np.asarray(draw()), np.asarray(draw())
    assert len(np.unique([first, second])) == 24

    @jit
    def again(seeds):
        tess.lax.tile_set_hw_seeds(seeds)  # Its result is unused, and it must still happen.
        return tess.lax.tile_get_hw_seeds(TILES), trip()[1]

    read, drawn = again(seeds)
    assert_array_equal(read, seeds)
    assert_array_equal(drawn, first[0])


def test_seeds_of_another_shape_are_refused():
    with pytest.raises(ipusim.Error, match=r"uint32 of shape \(6, 4\)"):
        tess.lax.tile_set_hw_seeds(tile_put_sharded(A, TILES))
