import dataclasses
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from ipusim.tiles import (
    TileShardedArray,
    custom_vertex,
    ipu_cycle_count,
    tile_constant_replicated,
    tile_constant_sharded,
    tile_data_barrier,
    tile_gather,
    tile_map,
    tile_put_replicated,
    tile_put_sharded,
)
from tests.checks import assert_trees_close, normal

TILES = (3, 700, 12)
X = normal(3, 4, 4)


def jit(function, **options):
    return ipusim.jit(function, options=ipusim.Options(verify_passes=True, **options))


def tiled_jit(function):
    return jit(function, execution="tiled")


def cycles_of(function, *arrays, **params):
    def timed(*arrays):
        *operands, start = ipu_cycle_count(*(tile_put_sharded(x, TILES) for x in arrays))
        _, end = ipu_cycle_count(tile_map(function, *operands, **params))
        return end.array - start.array

    return int(jit(timed)(*arrays)[0, 0])


@pytest.mark.parametrize("compiler", [jit, tiled_jit, jax.jit, lambda function: function])
def test_placing_and_mapping(compiler):
    def program(x, scale):
        placed = tile_put_sharded(x, TILES)
        ones = tile_constant_replicated(np.ones((4, 4), np.float32), TILES)
        placed, ones = tile_data_barrier(placed, ones)
        return {
            "sum": tile_map(lax.add_p, placed, ones),
            "moved": tile_gather(placed, [2, 2, 0, 1], [0, 1, 1, 3]),
            "copies": tile_put_replicated(x[0], [5, 6]),
            "constant": tile_constant_sharded(np.arange(3), TILES),
            "closure": tile_map(lambda a, k: (a @ a * scale + k,), placed, k=2)[0],
        }

    results = compiler(program)(X, 3.0)
    expected = {
        "sum": TileShardedArray(X + 1, TILES),
        "moved": TileShardedArray(X[[2, 2, 0, 1]], [0, 1, 1, 3]),
        "copies": TileShardedArray(X[[0, 0]], [5, 6]),
        "constant": TileShardedArray(np.arange(3, dtype=np.int32), TILES),
        "closure": TileShardedArray(X @ X * 3 + 2, TILES),
    }
    assert_trees_close(results, expected)


def test_primitives_take_their_own_parameters():
    def program(x):
        rows = (((1,), (1,)), ((), ()))
        return (
            tile_map(lax.mul_p, x, x),
            tile_map(lax.sin_p, x),
            tile_map(lax.reduce_sum_p, x, axes=(0,)),
            tile_map(lax.integer_pow_p, x, y=3),
            tile_map(lax.convert_element_type_p, x, new_dtype=np.int32, weak_type=False),
            tile_map(lax.dot_general_p, x, x, dimension_numbers=rows, precision=None),
            *tile_map(lax.sort_p, x, dimension=1, is_stable=True, num_keys=1),
        )

    expected = X * X, np.sin(X), X.sum(1), X**3, X.astype(np.int32), X @ X.mT, np.sort(X)
    assert_trees_close(tuple(y.array for y in jit(program)(TileShardedArray(X, TILES))), expected)


def test_each_tile_can_have_a_random_key():
    def draw(key):
        return jax.random.fold_in(key, 1), jax.random.normal(key, (2,))

    def program(keys):
        return tile_map(draw, tile_gather(tile_put_sharded(keys, TILES), [2, 1, 0], TILES))

    keys = jax.random.split(jax.random.key(0), 3)
    assert_trees_close(tuple(x.array for x in jit(program)(keys)), jax.vmap(draw)(keys[::-1]))


def test_indexing_keeps_the_tile_axis():
    x = TileShardedArray(X, TILES)
    assert (x[1].tiles, x[-1].shape, x[::2].tiles) == ((700,), (1, 4, 4), (3, 12))
    np.testing.assert_array_equal(x[1:, 2, :3], X[1:, 2, :3])
    np.testing.assert_array_equal(x[..., 0], X[..., 0])
    assert x[:, :1].squeeze().shape == (3, 4) and x.reshape(3, 16).tile_aval.shape == (16,)
    assert [entry.tiles for entry in x] == [(3,), (700,), (12,)]


def test_indexing_moves_nothing_between_tiles():
    assert jit(lambda x: x[1:, 0]).report(TileShardedArray(X, TILES)).exchange_cycles == 0


def test_stacked_results_stay_on_their_tiles():
    def program(x):
        return lax.scan(lambda x, _: (tile_map(jnp.tanh, x),) * 2, x, length=20)[1]

    report = jit(program).report(TileShardedArray(normal(3, 2500), TILES))
    assert set(np.flatnonzero(np.array(report.ipus[0].tile_bytes) >= 200_000)) == set(TILES)


def test_a_ring_inside_a_scan_with_a_clock_that_keeps_running():
    def ring(x):
        def step(x, _):
            x, now = ipu_cycle_count(tile_map(lax.add_p, x, tile_gather(x, [1, 2, 0], TILES)))
            return x, now.array

        return lax.scan(step, tile_put_sharded(x, TILES), length=4)

    compiled, expected = jit(ring), X
    result, clock = compiled(X)
    for _ in range(4):
        expected = expected + np.roll(expected, -1, axis=0)
    assert_trees_close(result, TileShardedArray(expected, TILES))
    assert (clock.shape, clock.dtype) == ((4, 3, 2), np.uint32)
    (per_trip,) = set(np.diff(clock[:, 0, 0]).tolist())
    assert clock[-1, 0, 0] <= compiled.report(X).cycles < clock[-1, 0, 0] + per_trip


def test_the_clock_follows_the_trips_that_a_loop_really_takes():
    slow = custom_vertex(lambda x: x + 1, cycles=3_000_000_000)

    def timed(x, trips):
        x = lax.fori_loop(0, trips, lambda _, x: tile_map(slow, x), x)
        return ipu_cycle_count(x)[1].array[0]

    compiled = jit(timed)
    for trips in (0, 3):
        low, high = map(int, compiled(TileShardedArray(X, TILES), trips))
        assert 0 <= (high << 32) + low - trips * slow.cycles < 10_000


def test_the_count_for_an_add_is_near_that_of_hardware():
    x = normal(3, 1024)
    assert cycles_of(lax.add_p, x, x + 1) == pytest.approx(1860, rel=0.1)  # Published, for Bow.


def test_a_custom_vertex_costs_its_own_estimate():
    @custom_vertex(cycles=lambda x, times: 1000 * times * x.size)
    def scale(x, times):
        return x * times

    assert cycles_of(scale, X, times=3) - cycles_of(scale, X, times=1) == 2000 * 16
    assert_trees_close(tile_map(scale, TileShardedArray(X, TILES), times=3).array, X * 3)


def test_a_function_costs_its_loops():
    def repeat(x, times):
        return lax.fori_loop(0, times, lambda _, y: y @ x, x)

    assert cycles_of(repeat, X, times=100) > 8 * cycles_of(repeat, X, times=10)


def test_outside_ipusim_the_count_is_zero_and_says_so():
    with pytest.warns(ipusim.IpusimWarning, match="outside ipusim.jit"):
        _, count = ipu_cycle_count(TileShardedArray(X, TILES))
    assert not np.asarray(count).any()


def test_memory_shows_on_the_right_tiles():
    def program(x):
        x = tile_put_sharded(x, TILES)
        return lax.scan(lambda x, _: (tile_map(jnp.tanh, x), None), x, length=3)[0]

    report = jit(program).report(jax.ShapeDtypeStruct((3, 25_000), np.float32))
    per_tile = np.asarray(report.ipus[0].tile_bytes)
    assert set(np.flatnonzero(per_tile >= 100_000)) == set(TILES)
    assert not jit(program).report(jax.ShapeDtypeStruct((3, 200_000), np.float32)).fits


def test_entries_on_one_tile_take_turns():
    def cycles(tiles):
        compiled = jit(lambda x: tile_map(jnp.exp, tile_put_sharded(x, tiles)))
        return compiled.report(normal(3, 4096)).cycles

    assert cycles((0, 0, 0)) == pytest.approx(3 * cycles((0, 1, 2)), rel=0.01)


def test_gradients_are_maps_on_the_same_tiles():
    def body(a, n):
        return jnp.tanh(a @ a) * n, n + 1

    def loss(x):
        counts = tile_constant_sharded(np.arange(3), TILES)
        y, _ = tile_map(body, tile_gather(tile_put_sharded(x, TILES), [1, 1, 0], TILES), counts)
        return (y.array**2).sum()

    def plain(x):
        return (jax.vmap(body)(x[np.array([1, 1, 0])], np.arange(3))[0] ** 2).sum()

    compiled = jit(jax.grad(loss))
    assert_trees_close(compiled(X), jax.grad(plain)(X))
    assert "body_gradient" in compiled.ir(X)


@pytest.mark.parametrize("policy", ["warn", "ignore"])
def test_a_tile_that_the_target_lacks_is_refused_with_the_users_line(policy):
    compiled = ipusim.jit(
        lambda x: tile_put_sharded(x, TILES),
        target=dataclasses.replace(ipusim.target(), tiles=64),
        options=ipusim.Options(when_out_of_memory=policy),
    )
    with pytest.raises(ipusim.Error, match=r"test_tile_programming.py:\d+ uses tile 700.*64 tiles"):
        compiled(X)


def test_the_example(capsys):
    example = Path(__file__).parents[2] / "examples/heat_on_tiles.py"
    runpy.run_path(str(example), run_name="__main__")
    rows = capsys.readouterr().out.replace(",", "").splitlines()[1:]
    few, more, many = (int(row.split()[1]) for row in rows)
    assert few > 8 * more and many < more < 8 * many


def on(*tiles):
    return TileShardedArray(X, tiles)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tile_map(lax.add_p, on(0, 1, 2), on(0, 2, 1)), "different tiles"),
        (lambda: tile_map(lax.add_p, on(0, 1, 2), X), "operand 1 is of type ndarray"),
        (lambda: tile_map(lax.add_p), "at least one"),
        (lambda: tile_map("add", on(0, 1, 2)), "primitive, a function"),
        (lambda: tile_map(lax.reduce_sum_p, on(0, 1, 2)), "cannot apply reduce_sum"),
        (lambda: tile_map(lambda x: tile_put_sharded(x, range(4)), on(0, 1, 2)), "one tile"),
        (lambda: tile_put_sharded(X, (0, 1)), "each of the 2 tiles"),
        (lambda: tile_put_sharded(X, (0, -1, 2)), "tile -1"),
        (lambda: tile_put_sharded([[1, 2], [3]], (0, 1)), "ragged"),
        (lambda: tile_put_replicated(X, ()), "empty"),
        (lambda: tile_put_replicated(X, 3), "sequence of integers"),
        (lambda: tile_gather(X, [0, 3], [0, 1]), "no entry 3"),
        (lambda: tile_gather(X, [0], [0, 1]), "one index a tile"),
        (lambda: jax.jit(lambda x: tile_constant_sharded(x, TILES))(X), "known while tracing"),
        (lambda: custom_vertex(jnp.exp, cycles=-1), "0 or more"),
        (lambda: on(0, 1, 2)[[0, 1]], "tile_gather"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises(ipusim.Error, match=message):
        mistake()


def test_a_primitive_explains_entries_that_do_not_fit():
    a, b = (tile_put_sharded(np.ones((2, n), np.float32), (0, 1)) for n in (3, 4))
    with pytest.raises(ipusim.Error, match="cannot apply add"):
        tile_map(lax.add_p, a, b)
