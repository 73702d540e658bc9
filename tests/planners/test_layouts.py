import dataclasses

import numpy as np
import pytest

from ipusim.lowering.tiles.mapping import Layout, linear_layout, placed_layout
from ipusim.lowering.tiles.rearrange import plan_rearrangement
from ipusim.lowering.tiles.targets import target

GC200 = target("gc200")
SMALL = dataclasses.replace(GC200, tiles=32)


def test_small_tensors_fill_few_tiles_with_at_least_128_bytes():
    assert linear_layout((100,), "float32", GC200).bytes_per_tile[:4].tolist() == [128, 136, 136, 0]
    assert linear_layout((), "float16", GC200).bytes_per_tile.sum() == 2
    assert linear_layout((0, 3), "float16", GC200).tiles_used == 0


def test_wide_numbers_are_stored_in_32_bits():
    assert linear_layout((1000,), "int64", GC200).nbytes == 4000


@pytest.mark.parametrize("seed", range(10))
def test_linear_layouts_are_ordered_even_and_in_whole_vectors(seed):
    size = int(np.random.default_rng(seed).integers(1, 300_000))
    layout = linear_layout((size,), "float16", GC200)
    tiles = layout.tile_of(np.arange(size))
    counts = np.bincount(tiles)
    assert np.all(np.diff(tiles) >= 0)
    assert np.array_equal(counts, layout.elements_per_tile[: layout.tiles_used])
    assert np.all(counts[:-1] % 4 == 0)
    assert np.ptp(counts) < 8


@pytest.mark.parametrize("seed", range(10))
def test_a_layout_follows_reshapes_and_transposes_as_numpy_does(seed):
    rng = np.random.default_rng(seed)
    layout = Layout((6, 10, 4), (2, 3, 2), (1, 1, 1), 4, SMALL.tiles).rotated(25)
    homes = layout.tile_of(np.arange(240))
    for _ in range(3):
        shape = tuple(int(size) for size in rng.permutation([4, 5, 2, 6]))
        permutation = tuple(int(axis) for axis in rng.permutation(4))
        homes = homes.reshape(shape).transpose(permutation).ravel()
        layout = layout.transposed(shape, permutation)
    assert np.array_equal(layout.tile_of(np.arange(240)), homes)
    assert np.array_equal(np.bincount(homes, minlength=32), layout.elements_per_tile)
    tiles, positions = layout.locate(layout.elements(5, 1000))
    assert set(tiles) == {layout.block_tiles()[5]}
    assert positions.tolist() == list(range(len(positions)))


def test_a_transpose_and_its_inverse_cancel():
    layout = linear_layout((4, 50, 6), "float32", SMALL)
    assert layout.transposed((4, 50, 6), (1, 2, 0)).transposed((50, 6, 4), (2, 0, 1)) == layout


def test_placed_rows_add_up_on_a_shared_tile():
    layout = placed_layout((3, 5), "float32", (7, 2, 7), SMALL)
    assert (layout.bytes_per_tile[2], layout.bytes_per_tile[7]) == (20, 40)


def test_rearranging_costs_nothing_then_an_exchange_then_a_transposition_too():
    shape = (2048, 2048)
    rows = linear_layout(shape, "float16", GC200)
    same = plan_rearrangement(rows, rows, GC200)
    blocks = plan_rearrangement(rows, Layout(shape, (46, 32), (1, 1), 2, GC200.tiles), GC200)
    columns = plan_rearrangement(rows, rows.transposed(shape, (1, 0)), GC200)
    assert same.cycles == 0
    assert blocks.compute_cycles == 0
    assert blocks.exchange_cycles >= rows.max_bytes / 4
    assert columns.compute_cycles > 0
    assert columns.cycles > blocks.cycles


def test_gathering_onto_one_tile_takes_as_long_as_that_tile_receives():
    spread = linear_layout((100_000,), "float32", GC200)
    single = Layout((100_000,), (1,), (1,), 4, GC200.tiles)
    for have, want in ((spread, single), (single, spread)):
        assert plan_rearrangement(have, want, GC200).exchange_cycles >= 100_000
