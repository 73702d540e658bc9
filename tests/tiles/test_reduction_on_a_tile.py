"""How one tile shares its regions among workers and vertices."""

import pytest

from ipusim.ir.errors import Error
from ipusim.lowering.tiles.reduction import workers
from ipusim.lowering.tiles.reduction.operations import Element, Kernel
from ipusim.lowering.tiles.reduction.regions import Region, Run
from ipusim.lowering.tiles.reduction.specialisations import (
    MAX_FIELD,
    MAX_LIST,
    group_into_vertices,
    specialise,
)
from ipusim.lowering.tiles.reduction.tile import plan_tile

FLOAT, HALF = Element(4, True), Element(2, True)
ADD = Kernel("add", FLOAT, FLOAT, FLOAT, reads_input=True)
ADD_HALVES = ADD._replace(source=HALF)


def scalars(lengths):
    offsets = [sum(lengths[:index]) for index in range(len(lengths))]
    return [Region(i, 1, (Run(offsets[i], n, 1),)) for i, n in enumerate(lengths)]


@pytest.mark.parametrize(
    ("rows", "count", "grain", "expected"),
    [
        (9, 4, 1, [3, 3, 3]),
        (3, 6, 1, [3]),
        (7, 6, 1, [3, 2, 2]),
        (50, 3, 4, [16, 16, 18]),
        (7, 3, 4, [4, 3]),
    ],
)
def test_rows_are_split_among_as_few_workers_as_help(rows, count, grain, expected):
    assert workers.split_rows(rows, count, grain) == expected


def test_outputs_are_split_among_as_few_workers_as_help():
    assert workers.split_outputs(8, 6) == [2, 2, 2, 2]
    assert workers.split_outputs(14, 6) == [3, 3, 2, 2, 2, 2]


def test_equal_regions_stay_with_their_neighbours():
    hands = workers.deal_regions(scalars([8] * 14), ADD, 6)
    assert [[r.output for r in hand] for hand in hands][:3] == [[0, 1, 2], [3, 4, 5], [6, 7]]


def test_unequal_regions_are_dealt_cheapest_first():
    hands = workers.deal_regions(scalars([4000, 400, 800]), ADD, 2)
    assert [[r.output for r in hand] for hand in hands] == [[0, 1], [2]]


def test_rows_are_shared_only_if_the_slowest_region_gains():
    assert workers.choose_row_splits(scalars([4000, 40]), ADD, 6) == [5, 1]
    assert workers.choose_row_splits(scalars([4000] * 4), ADD, 6) == [1] * 4
    assert workers.choose_row_splits(scalars([40]), ADD, 6) == [1]


def test_one_partial_an_output_is_still_continuous():
    assert specialise(scalars([1, 1, 1]), ADD) == "all_regions_continuous"


def test_misaligned_halves_need_the_general_kernel_only_when_read_in_place():
    region = Region(0, 1, (Run(0, 3, 1), Run(10, 4, 1)), regular=False)
    assert specialise([region], ADD_HALVES) == "scalar_output_regions"
    assert specialise([region], ADD_HALVES._replace(reads_input=False)) == "all_regions_continuous"


def test_scale_or_update_rules_out_the_single_input_kernel():
    assert specialise(scalars([5000]), ADD) == "scalar_output_single_input"
    assert specialise(scalars([5000]), ADD._replace(adjusts=True)) == "all_regions_continuous"


def test_compact_vertices_take_what_they_can_and_one_general_vertex_takes_the_rest():
    odd = [Region(slot, 5, (Run(100 * slot, 4, 5),)) for slot in (4, 13)]
    columns = [Region(9 + shift, 2, (Run(2000 + shift, 4, 4),)) for shift in (0, 2)]
    groups = group_into_vertices([*scalars([6, 6, 6, 9]), odd[0], *columns, odd[1]], ADD)
    assert [(kind, len(regions)) for kind, regions in groups] == [
        ("all_regions_continuous", 3),
        ("all_regions_continuous", 1),
        ("strided_reduce", 2),
        ("default", 2),
    ]


def test_two_columns_of_halves_are_widened_to_one_vector():
    plan = plan_tile((Region(0, 2, (Run(0, 600, 2),)),), ADD_HALVES, 6)
    assert [(v.step, v.regions[0].width) for v in plan.vertices] == [(0, 4)] * 6 + [(1, 1)] * 2


@pytest.mark.parametrize(
    "runs", [(Run(0, 3 * MAX_FIELD, 4),), (Run(0, 3 * MAX_LIST - 2, 64), Run(10**6, 2, 32))]
)
def test_counts_too_large_for_a_field_are_split_even_with_no_worker_free(runs):
    plan = plan_tile((Region(0, 4, runs, regular=len(runs) == 1),), ADD, 1)
    assert [vertex.step for vertex in plan.vertices] == [0, 0, 0, 1]
    for vertex in plan.vertices:
        assert vertex.regions[0].factor <= MAX_FIELD
        assert vertex.regions[0].piece_count <= MAX_LIST


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (Region(0, 4, ()), "empty"),
        (Region(0, 4, (Run(0, 0, 4),)), "empty"),
        (Region(0, 4, (Run(0, 2, 3),)), "ragged"),
        (Region(0, 0, (Run(0, 2, 3),)), "no outputs"),
    ],
)
def test_bad_partials_are_refused(region, message):
    with pytest.raises(Error, match=message):
        plan_tile((region,), ADD, 6)
