"""PopART's test models that need replicas, IO tiles or a pipeline, against NumPy and plain JAX."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ipusim.ir import Builder, Section
from tests.checks import normal
from tests.graph_models.common import COUNTING, MODES, close, halve_and_descend, l1, ops_of, prepare


def mostly_slow(variants, quick):
    return [pytest.param(*v, marks=[] if v in quick else [pytest.mark.slow]) for v in variants]


def load_through(b, buffer, tile_set):
    with b.settings(tile_set=tile_set):
        x = b.load(buffer)
    return b.op("tile_copy", x, destination="compute") if tile_set == "io" else x


def store_through(b, buffer, x, tile_set):
    x = b.op("tile_copy", x, destination="io") if tile_set == "io" else x
    with b.settings(tile_set=tile_set):
        b.store(buffer, x)


@pytest.mark.parametrize(
    ("mode_a", "mode_b", "mode_c"),
    mostly_slow(itertools.product(MODES, repeat=3), [MODES, MODES[::-1], (MODES[0],) * 3]),
)
def test_model_3_each_stream_overlaps_in_its_own_way(mode_a, mode_b, mode_c):
    b = Builder()
    first, second, total = (b.host_buffer(name, (1,), slots=6) for name in "ABC")
    store_through(
        b, total, b.add(load_through(b, first, "io"), load_through(b, second, "io")), "io"
    )
    modes = {"A": mode_a, "B": mode_b, "C": mode_c}
    executable = prepare(b, device_iterations=2, accumulation=3, io_tiles=32, overlap_streams=modes)

    for seed in (0, 2):
        x, y = normal(6, 1, seed=seed), normal(6, 1, seed=seed + 1)
        close(executable.run({"A": x, "B": y})["C"], x + y)
    main = executable.inspect().program.main
    (steps,) = (op.attrs["body"] for op in main.ops if op.attrs.get("role") == "steps")
    for name in "AB":
        in_main, in_steps = (
            any(op.kind == "host_load" and op.attrs["buffer"].name == name for op in graph.ops)
            for graph in (main, steps)
        )
        assert in_steps == (modes[name] != "just_in_time")
        assert in_main or modes[name] != "all_loops"


@pytest.mark.parametrize("update_in_call", [False, True])
@pytest.mark.parametrize("reduce_in_call", [False, True])
def test_model_5_replicas_share_a_gradient(reduce_in_call, update_in_call):
    b = Builder()
    inputs, labels = b.stream("inputs", (1, 1, 10)), b.stream("labels", (1, 1, 5))
    weights = b.variable("weights", np.zeros((1, 10, 5)))
    error = b.sub(b.matmul(inputs, weights), labels)
    b.output(l1(b, error, 0.1))
    slope = b.mul(b.op("sign", error), 0.1 / 5)
    gradient = b.matmul(b.transpose(inputs, (0, 2, 1)), slope)
    if reduce_in_call:
        reduce = Builder("sg1")
        reduce.output(reduce.op("all_reduce", reduce.input((1, 10, 5)), groups=[[0, 1]]))
        (gradient,) = b.call(reduce, gradient)
    else:
        gradient = b.op("all_reduce", gradient, groups=[[0, 1]])
    if update_in_call:
        update = Builder("sg2")
        halve_and_descend(update, update.input((1, 10, 5)), update.input((1, 10, 5)))
        b.call(update, weights, gradient, modifies=[0])
    else:
        halve_and_descend(b, weights, gradient)
    executable = prepare(b, replicas=2)

    x, y, w = normal(2, 10), normal(2, 5, seed=1), np.zeros((10, 5))
    for _ in range(2):
        outputs = executable.run({"inputs": x[:, None, None], "labels": y[:, None, None]})
        close(outputs["loss"], 0.1 * np.abs(x @ w - y).mean(1))
        w = (w - x.T @ np.sign(x @ w - y) * 0.02) / 2
        close(executable.read("weights"), w[None])


@pytest.mark.parametrize("replicas", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_the_remote_sharded_model_merges_its_loads(replicas):
    shapes = [(5, 5, 3), (5, 5, 3), (5, 5, 3), (10, 12, 4)]
    parts = [-(-math.prod(shape) // replicas) for shape in shapes]
    b = Builder()
    shared = b.remote_buffer("shared", parts[:1], slots=2)
    second, large = b.remote_buffer("second", parts[1:2]), b.remote_buffer("large", parts[3:])
    homes = [(shared, 0), (second, 0), (shared, 1), (large, 0)]
    loaded = [b.load(*home) for home in homes]
    for earlier, later in itertools.pairwise(loaded):
        b.order(earlier, later)
    for n, (shape, shard, (buffer, slot)) in enumerate(zip(shapes, loaded, homes, strict=True)):
        before = b.op("identity", shard)
        b.output(before, f"before{n}")
        scattered = b.op("reduce_scatter", b.stream(f"D{n}", shape), groups=[list(range(replicas))])
        updated = b.write(shard, scattered)
        b.order(before, updated)
        b.store(buffer, updated, slot)
    executable = prepare(b, replicas=replicas)
    assert {op.attrs["merged"] for op in ops_of(executable, "remote_load")} == {1}

    data = {f"D{n}": normal(replicas, *shape, seed=n) for n, shape in enumerate(shapes)}
    first, second = executable.run(data), executable.run(data)
    for n, part in enumerate(parts):
        total = data[f"D{n}"].sum(0).ravel()
        close(first[f"before{n}"], np.zeros((replicas, part)))
        close(second[f"before{n}"].ravel(), np.pad(total, (0, replicas * part - total.size)))


def layered(b, x, layers, depth, marks):
    """`depth` products a stage, on two IPUs in turn, each with a skip from two stages before.

    Every product is returned, and SGD updates the weights, which this gives in order.
    """
    weights, products = {}, {}
    for i, j in itertools.product(range(layers), range(depth)):
        weights[i, j] = b.variable(f"W{i}_{j}", first_weight(i, j))
        with b.settings(stage=i, ipu=i % 2):
            with b.settings(recompute="marked" if marks and j else "keep"):
                x = products[i, j] = b.matmul(x, weights[i, j])
            b.output(b.op("identity", x), f"M{i}_{j}", "all")
            if i >= 2:
                with b.settings(recompute="marked" if marks else "keep"):
                    x = b.add(x, products[i - 2, j])
    with b.settings(stage=layers - 1, ipu=(layers - 1) % 2):
        loss = l1(b, x, 0.1)
    trained = list(weights.values())
    gradients = b.gradients(loss, trained)
    with b.settings(section=Section.UPDATE):
        for w, gradient in zip(trained, gradients, strict=True):
            b.update(w, b.sub(b.mul(w, 0.99), b.mul(b.op("accumulate", gradient), 0.1)))


def first_weight(i, j):
    return normal(4, 4, seed=10 * i + j) / 2


def check_layered(executable, outputs, data, layers, depth):
    def loss(weights):
        x, products = data, {}
        for i, j in sorted(weights):
            x = products[i, j] = x @ weights[i, j]
            x = x + products[i - 2, j] if i >= 2 else x
        return 0.1 * jnp.abs(x).mean((-2, -1)).sum(), products

    weights = {key: first_weight(*key) for key in itertools.product(range(layers), range(depth))}
    gradients, products = jax.jit(jax.grad(loss, has_aux=True))(weights)
    for (i, j), w in weights.items():
        close(outputs[f"M{i}_{j}"], products[i, j])
        close(executable.read(f"W{i}_{j}"), 0.99 * w - 0.1 * gradients[i, j])


SIZES = [(2, 1), (3, 1), (3, 2), (4, 3), (5, 2)]


@pytest.mark.parametrize("pipeline", [False, True])
@pytest.mark.parametrize(("layers", "depth"), mostly_slow(SIZES, [(3, 2)]))
def test_the_recompute_model(pipeline, layers, depth):
    b = Builder()
    layered(b, b.variable("I", COUNTING / 8), layers, depth, marks=True)
    count = 2 * layers if pipeline else 1
    executable = prepare(b, ipus_per_replica=2, pipeline=pipeline, accumulation=count)
    data = np.stack([COUNTING / 8] * count) if pipeline else COUNTING / 8
    check_layered(executable, executable.run(), data, layers, depth)
    if layers > 2 and depth > 1:
        assert any(op.settings.recomputed for op in executable.inspect().program.ops())


@pytest.mark.parametrize(("layers", "depth"), mostly_slow(SIZES, [(3, 1)]))
def test_pipeline_model_1_trains_with_skips_and_anchors(layers, depth):
    b = Builder()
    layered(b, b.stream("x", (4, 4)), layers, depth, marks=False)
    executable = prepare(b, ipus_per_replica=2, pipeline=True, accumulation=2 * layers)
    data = normal(2 * layers, 4, 4, seed=99)
    check_layered(executable, executable.run({"x": data}), data, layers, depth)
    assert [op.attrs["count"] for op in ops_of(executable, "loop")] == [2]


ROUTES = [("compute", MODES[0]), *(("io", mode) for mode in MODES)]


@pytest.mark.parametrize(
    ("stages", "paths", "way_in", "way_out"),
    mostly_slow(
        itertools.product((2, 3, 5), (1, 2), ROUTES, ROUTES),
        [(2, 1, ROUTES[0], ROUTES[0]), (3, 2, ROUTES[2], ROUTES[1])],
    ),
)
def test_pipeline_model_0_runs_parallel_paths(stages, paths, way_in, way_out):
    """The first path takes the given ways, and any other the compute tiles."""
    b, trips = Builder(), stages + 2
    for path in range(paths):
        sets = (way_in[0], way_out[0]) if path == 0 else ("compute", "compute")
        with b.settings(stage=0, ipu=0):
            x = load_through(b, b.host_buffer(f"in{path}", (4, 4), slots=trips), sets[0])
        for stage in range(stages):
            with b.settings(stage=stage, ipu=stage):
                x = b.matmul(x, b.variable(f"W{path}_{stage}", first_weight(path, stage)))
                if stage < stages - 1:
                    x = b.op("ipu_copy", x, source=stage, destination=stage + 1)
        with b.settings(stage=stages - 1, ipu=stages - 1):
            b.in_place("add", b.variable(f"total{path}", COUNTING), x)
            store_through(b, b.host_buffer(f"out{path}", (4, 4), slots=trips), x, sets[1])
    executable = prepare(
        b,
        ipus_per_replica=stages,
        pipeline=True,
        device_iterations=trips,
        io_tiles=32,
        overlap_streams={"in0": way_in[1], "out0": way_out[1]},
    )

    data = {f"in{path}": normal(trips, 4, 4, seed=50 + path) for path in range(paths)}
    outputs = executable.run(data)
    for path in range(paths):
        expected = data[f"in{path}"]
        for stage in range(stages):
            expected = expected @ first_weight(path, stage)
        close(outputs[f"out{path}"], expected)
        close(executable.read(f"total{path}"), COUNTING + expected.sum(0))
    (loop,) = ops_of(executable, "loop")
    copies = [op for op in loop.attrs["body"].ops if op.kind == "ipu_copy"]
    assert [len(op.inputs) for op in copies] == [paths] * (stages - 1)
