import dataclasses

import numpy as np
import pytest

from ipusim.lowering.tiles.slicing import Lookup, lookup_cost, plan_lookup
from ipusim.lowering.tiles.targets import target

BOW = target("bow")


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_stays_on_the_chip_and_holds_the_table_once(seed):
    rng = np.random.default_rng(seed)
    sizes = (int(size) for size in np.exp(rng.uniform(0, (3, 11, 7, 11))))
    problem = Lookup(*sizes, int(rng.choice([1, 2, 4])), [None, "add", "set"][seed % 3])
    machine = dataclasses.replace(BOW, tiles=int(rng.choice([1, 10, 1472])))
    plan = plan_lookup(problem, machine, 0.6)
    assert plan.tiles_used <= machine.tiles
    assert plan.row_split <= (problem.rows + 1) // 2
    held = plan.table_layout(machine).elements_per_tile.sum()
    assert held == problem.groups * problem.rows * problem.features
    # No tile copies more than 8 bytes a cycle.
    moved = problem.groups * problem.lookups * problem.features * problem.itemsize
    assert lookup_cost(plan, machine).compute_cycles >= moved / machine.tiles / 8


def test_a_small_table_is_copied_and_a_large_one_is_split():
    small = plan_lookup(Lookup(1, 32, 16, 30_000, 4), BOW, 0.6)
    large = plan_lookup(Lookup(1, 100_000, 16, 32, 4), BOW, 0.6)
    assert small.row_split == 1 < small.lookup_split
    assert large.row_split > large.lookup_split


def test_overwriting_never_splits_the_lookups():
    adding, setting = (
        plan_lookup(Lookup(1, 32, 16, 4096, 4, how), BOW, 0.6) for how in ("add", "set")
    )
    assert setting.lookup_split == 1 < adding.lookup_split


def test_lookups_run_in_steps_when_memory_is_short():
    plan = plan_lookup(Lookup(1, 100_000, 512, 500_000, 4), BOW, 0.2)
    assert plan.serial_lookups > 1
    assert lookup_cost(plan, BOW).temporary_bytes.max() <= 0.2 * BOW.bytes_per_tile


def test_sorted_indices_are_searched_and_not_scanned():
    scanned, searched = (
        lookup_cost(plan_lookup(Lookup(1, 30_000, 128, 8192, 4, "add", ordered), BOW, 0.6), BOW)
        for ordered in (False, True)
    )
    assert searched.cycles < scanned.cycles
