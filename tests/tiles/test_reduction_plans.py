"""Whole reduction plans, against NumPy."""

import dataclasses
import itertools
import math
import os

import ml_dtypes
import numpy as np
import pytest

from ipusim.ir.errors import Error
from ipusim.lowering.tiles.mapping import Layout, placed_layout
from ipusim.lowering.tiles.reduction import Specialisation, plan_reduction
from ipusim.lowering.tiles.targets import target

SCALE = int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))
REFERENCES = {
    "add": np.add.reduce,
    "square_add": lambda x, axis: np.add.reduce(x * x, axis),
    "mul": np.multiply.reduce,
    "max": np.maximum.reduce,
    "min": np.minimum.reduce,
    "and": np.logical_and.reduce,
    "or": np.logical_or.reduce,
}


def chip(tiles, **changes):
    return dataclasses.replace(target("gc200"), tiles=tiles, **changes)


def random_problem(rng):
    sizes = [1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 33, 100, 257]
    shape = (20_001,)
    while math.prod(shape) > 20_000:
        shape = tuple(int(size) for size in rng.choice(sizes, rng.integers(1, 7)))
    axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.5)
    return shape, axes, chip(int(rng.choice([1, 2, 3, 7, 16, 64, 1472])))


def small_integers(rng, shape, dtype, op):
    if op in ("and", "or"):
        return (rng.random(shape) < 0.98) == (op == "and")
    return rng.choice([-1, 1] if op == "mul" else [-2, -1, 0, 1, 2], shape).astype(dtype)


def assert_each_element_arrives_once(plan):
    """Follows the elements themselves, as lists, through every exchange and vertex."""
    routing = plan.route()
    table = [[index] for index in routing.blocks.ravel().tolist()]
    length = routing.blocks.shape[1]
    for routed in routing.stages:
        if routed.sources is not None:
            table = [table[index] for index in routed.sources.ravel()]
            length = routed.sources.shape[1]
        results = []
        for holder, kind in enumerate(routed.stage.kinds):
            partials, slots = table[holder * length : (holder + 1) * length], {}
            for vertex in routed.plans[kind].vertices:
                source = slots if vertex.step else partials
                for region in vertex.regions:
                    for slot, row in enumerate(region.indices().tolist(), region.output):
                        assert slot not in slots
                        slots[slot] = [element for index in row for element in source[index]]
            results += [slots.get(slot) for slot in range(routed.outputs)]
        table = results
    elements = np.arange(math.prod(plan.shape)).reshape(plan.shape)
    rows = np.moveaxis(elements, plan.axes, range(-len(plan.axes), 0))
    expected = rows.reshape(len(routing.outputs), -1).tolist()
    assert [sorted(table[index]) for index in routing.outputs] == expected


@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_fuzz_plans_give_numpys_value_exactly(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        shape, axes, machine = random_problem(rng)
        op = str(rng.choice(list(REFERENCES)))
        dtype = "bool" if op in ("and", "or") else rng.choice(["float32", "float16", "int32"])
        x = small_integers(rng, shape, dtype, op)
        plan = plan_reduction(shape, dtype, axes, op=op, target=machine)
        expected = REFERENCES[op](x.astype(np.float64), axis=axes).astype(dtype)
        np.testing.assert_array_equal(plan.run(x), expected, strict=True, err_msg=repr(plan))
        assert plan.cycles > 0
        assert all(0 <= v.tile < machine.tiles and 0 <= v.worker < 6 for v in plan.vertices)


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_fuzz_each_element_reaches_its_output_exactly_once(seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(12):
        shape, axes, machine = random_problem(rng)
        dtype = rng.choice(["float32", "float16", "int8"])
        assert_each_element_arrives_once(plan_reduction(shape, dtype, axes, target=machine))


@pytest.mark.parametrize("seed", range(3 * SCALE))
def test_fuzz_plans_follow_blocked_and_transposed_layouts(seed):
    rng, machine, followed = np.random.default_rng(seed), chip(64), 0
    for _ in range(25):
        stored = tuple(int(size) for size in rng.choice([1, 4, 6, 12, 15], 3))
        layout = Layout(stored, tuple(rng.integers(1, 5, 3).tolist()), (1, 2, 1), 4, machine.tiles)
        permutation = tuple(rng.permutation(3).tolist())
        layout = layout.transposed(stored, permutation)
        *leading, last = (stored[axis] for axis in permutation)
        shape = (*leading, 2, last // 2) if last % 2 == 0 else (*leading, last)
        axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.5)
        plan = plan_reduction(shape, "float32", axes, target=machine, layout=layout)
        assert_each_element_arrives_once(plan)
        followed += plan.cost.input_layouts == (layout,)
    assert followed >= 12


def test_a_placed_input_is_reduced_on_its_own_tiles():
    layout = placed_layout((3, 100), "float32", (5, 900, 17), target())
    plan = plan_reduction((3, 100), "float32", 1, layout=layout)
    assert {vertex.tile for vertex in plan.vertices} == {5, 17, 900}
    assert plan.cost.exchange_cycles == 0


@pytest.mark.parametrize(
    ("shape", "axes", "phases"),
    [
        ((1472, 64), 1, ["input"]),
        ((8, 512), 0, ["output"]),
        ((64, 1000), 1, ["input", "output"]),
        ((1000, 64), 0, ["intermediate", "output"]),
        ((100_000,), 0, ["input", "intermediate", "output"]),
    ],
)
def test_stages_across_tiles_square_first_and_scale_last(shape, axes, phases):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
    plan = plan_reduction(shape, "float32", axes, op="square_add", scale=0.5, update=True)
    out = np.full(plan.output_shape, 7, np.float32)
    np.testing.assert_array_equal(plan.run(x, out), 7 + 0.5 * (x * x).sum(axes))
    assert [phase for phase, _ in itertools.groupby(v.phase for v in plan.vertices)] == phases
    assert all((v.op == "square_add") == (v.stage == 0) for v in plan.vertices)
    assert sum(v.partials for v in plan.vertices if v.stage == 0) == x.size


@pytest.mark.parametrize(
    ("shape", "axes", "op", "specialisation", "path", "compute_sets"),
    [
        ((12, 64), 1, "add", "all_regions_continuous", "large_inner_factor", 1),
        ((12, 64), 1, "mul", "scalar_output_regions", "large_inner_factor", 1),
        ((8, 48), 0, "add", "strided_reduce", "single_stage", 1),
        ((8, 48), 0, "mul", "default", "single_stage", 1),
        ((3, 6, 5, 4), (0, 2), "max", "strided_reduce_outer", "single_stage", 1),
        ((60_000,), 0, "add", "scalar_output_single_input", "split_rows", 2),
        ((400, 4), 0, "add", "strided_reduce", "split_rows", 2),
        ((16, 4, 2), (0, 2), "add", "strided_reduce", "small_inner_factor", 2),
        ((400, 3), 0, "add", "strided_reduce", "awkward_columns", 2),
    ],
)
def test_each_specialisation_and_path_is_reached(
    shape, axes, op, specialisation, path, compute_sets
):
    plan = plan_reduction(shape, "float32", axes, op=op, target=chip(1))
    first = {(v.specialisation, v.path) for v in plan.vertices if v.stage == 0}
    assert first == {(Specialisation(specialisation), path)}
    assert plan.vertices[-1].stage + 1 == compute_sets
    assert_each_element_arrives_once(plan)


def test_log_add_is_logsumexp_without_overflow():
    x = np.random.default_rng(0).normal(500, 5, (40, 300)).astype(np.float32)
    x[0] = -np.inf
    plan = plan_reduction(x.shape, x.dtype, 1, op="log_add", scale=2.0)
    expected = np.logaddexp.reduce(x.astype(np.float64), axis=1) + 2
    np.testing.assert_allclose(plan.run(x), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    plan = plan_reduction((4096,), dtype, 0, target=chip(1, workers=1))
    assert plan.run(np.ones(4096, dtype)) == 4096


def test_the_order_of_additions_is_the_plans():
    x = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    alone = plan_reduction(x.shape, x.dtype, 0, target=chip(1, workers=1)).run(x)
    assert alone == np.cumsum(x)[-1] != plan_reduction(x.shape, x.dtype, 0).run(x)


def test_cycles_are_those_of_the_slowest_workers():
    plan = plan_reduction((16, 256, 8, 4), "float16", (1, 3), target=chip(1024))
    busy = {}
    for v in plan.vertices:
        busy[v.stage, v.tile, v.worker] = busy.get((v.stage, v.tile, v.worker), 0) + v.cycles
    slowest = sum(max(n for key, n in busy.items() if key[0] == stage) for stage in range(3))
    assert slowest <= plan.cost.compute_cycles <= slowest + 4 * 300  # Launches and a cast.
    assert plan.cost.exchange_cycles >= 64 * 8  # 64 tiles each send one tile 8 floats.


@pytest.mark.parametrize(("shape", "axes"), [((997, 1001), 1), ((37, 41, 43, 7), (0, 2))])
def test_costing_a_sample_of_many_kinds_of_tile_stays_close(shape, axes):
    for stage in plan_reduction(shape, "float32", axes, target=chip(200)).stages:
        exact = np.max([stage.plan(kind).busiest for kind in set(stage.kinds)], axis=0).sum()
        assert 0.7 * exact <= stage.loads.busiest.max(axis=0).sum() <= exact


def test_a_huge_reduction_is_costed_from_its_shape_and_never_beats_the_chip():
    for shape, axes in [((10**9, 2, 2), 1), ((10**11,), 0), ((10**5, 10**5 + 1), 0)]:
        assert plan_reduction(shape, "float16", axes).cycles > math.prod(shape) / 1472 / 8


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (((0, 4), "float32", 0), {}, "empty set of partials"),
        (((4, -1), "float32", 0), {}, "negative"),
        (((4.5,), "float32", 0), {}, "whole numbers"),
        (((4,), "float32", 1), {}, "axis 1"),
        (((4, 4), "float32", (1, -1)), {}, "twice"),
        (((4,), "floot", 0), {}, "not a data type"),
        (((4,), "float32", 0), {"op": "squared_add"}, "Did you mean 'square_add'"),
        (((4,), "float32", 0), {"op": "and"}, "booleans or integers"),
        (((4,), "int32", 0), {"op": "log_add"}, "floating-point"),
        (((4,), "float32", 0), {"scale": float("nan")}, "out of range"),
        (((4,), "int32", 0), {"scale": 0.5}, "out of range"),
        (((4,), "bool", 0), {"op": "or", "scale": 2}, "cannot be scaled"),
        (((4,), "float32", 0), {"target": "gc3"}, "Unknown target"),
    ],
)
def test_a_bad_problem_is_refused(arguments, options, message):
    with pytest.raises(Error, match=message):
        plan_reduction(*arguments, **options)


def test_bad_data_is_refused():
    plan = plan_reduction((2, 2), "int32", 0)
    for arguments, message in [
        (([[1, 2], [3]],), "ragged"),
        ((np.ones(4, np.int32),), "shape"),
        ((np.ones((2, 2)),), "Cast it"),
        ((np.ones((2, 2), np.int32), np.ones(2, np.int32)), "update=True"),
    ]:
        with pytest.raises(Error, match=message):
            plan.run(*arguments)
