"""`execution="tiled"` against plain JAX. Small integers make every order of summing exact."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ipusim
from ipusim.lowering.tiles.contraction.problem import ContractionPlan
from ipusim.lowering.tiles.op_plan import Choices
from ipusim.lowering.tiles.walk import plan_ops
from ipusim.lowering.xla.tiled import tile_axis
from ipusim.tiles import plan_reduction
from tests.checks import assert_trees_close, normal


def chip(tiles, **changes):
    return dataclasses.replace(ipusim.target("gc200"), tiles=tiles, **changes)


def tiled(function, target="gc200", **options):
    options = ipusim.Options(execution="tiled", when_out_of_memory="ignore", **options)
    return ipusim.jit(function, target=target, options=options)


def integers(*shape, dtype=np.float32, low=-2, high=3, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def check(function, *args, target="gc200", **options):
    """Returns the plans that ran."""
    compiled = tiled(function, target, **options)
    assert_trees_close(compiled(*args), jax.jit(function)(*args), tolerance=0)
    choices = Choices(**{k: v for k, v in options.items() if k in Choices.__dataclass_fields__})
    plans = plan_ops(compiled.inspect(*args).program, ipusim.target(target), choices)
    return [plan.detail for plan in plans.values() if plan.detail is not None]


@pytest.mark.parametrize("tiles", [5, 1472])
def test_reductions(tiles):
    def reductions(x, n):
        sums = [x.sum(), x.sum((0, 2)), (x * x).sum(1), x.astype(np.float16).sum(2)]
        others = [x.max(0), n.min((1, 2)), jnp.prod(n | 1, 0), (x > -2).all(2), (x > 1).any(0)]
        return sums, others, lax.reduce_or(n, (1,))

    check(reductions, integers(7, 33, 10), integers(3, 5, 70, dtype=np.int8), target=chip(tiles))


@pytest.mark.parametrize(("shape", "axes"), [((20_000,), 0), ((37, 6, 3), 0), ((9, 50, 7), (0, 2))])
def test_a_sum_rounds_exactly_as_its_plan_does(shape, axes):
    x, machine = normal(*shape), chip(16)
    planned = plan_reduction(shape, x.dtype, axes, target=machine).run(x)
    np.testing.assert_array_equal(tiled(lambda x: x.sum(axes), machine)(x), planned)
    assert not np.array_equal(planned, jnp.sum(x, axes))


def test_a_reduction_follows_the_layout_that_a_matmul_left():
    def function(a, b):
        product = a @ b
        return product.sum(0), product.T.max(0), product.reshape(5, 9, 70).sum((0, 2))

    plans = check(function, integers(45, 20), integers(20, 70), target=chip(64))
    assert any(len(plan.holdings.layout.shape) > 1 for plan in plans[1:])


@pytest.mark.parametrize("tiles", [1, 23, 1472])
def test_matmuls(tiles):
    def products(a, b, v):
        return (
            jnp.einsum("gmk,gkn->gmn", a, b),
            jnp.einsum("gmk,gkn->nm", a, b),
            v @ v,
            a[0, 0] @ b[0],
            jnp.matmul(a.astype(np.int8), b.astype(np.int8), preferred_element_type=np.int32),
            a.astype(np.float16) @ b.astype(np.float16),
        )

    check(products, integers(3, 13, 70), integers(3, 70, 19), integers(9000), target=chip(tiles))


def test_serial_splits_run_step_by_step():
    def products(a, b, c, d):
        return a @ b, c @ d, d.T @ c.T

    operands = integers(40, 32), integers(32, 300), integers(20, 900), integers(900, 16)
    plans = check(products, *operands, target=chip(3), available_memory_proportion=0.01)
    assert any(plan.serial_depth > 1 for plan in plans)
    assert any(plan.serial_rows * plan.serial_columns > 1 for plan in plans)


def random_convolution(rng):
    rank, groups = int(rng.integers(1, 3)), int(rng.choice([1, 1, 2, 4]))
    taps, depth, filters = rng.integers(1, 5, rank), *rng.choice([1, 3, 20], 2)
    x = integers(2, groups * depth, *rng.integers(8, 12, rank), seed=1)
    w = integers(groups * filters, depth, *taps, seed=2)
    strides, *dilations = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(3))
    padding = rng.integers(-1, 3, (rank, 2)).clip(min=[-1, 0]).tolist()

    def convolve(x, w):
        return lax.conv_general_dilated(
            x, w, strides, padding, *dilations, feature_group_count=groups
        )

    def with_gradients(x, w):
        y, pull = jax.vjp(convolve, x, w)
        return y, pull(jnp.sign(y))

    return with_gradients, x, w


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
)
def test_convolutions_and_their_gradients(seed):
    rng = np.random.default_rng(seed)
    plans = check(*random_convolution(rng), target=chip(int(rng.choice([4, 60, 1472]))))
    assert sum(isinstance(plan, ContractionPlan) for plan in plans) == 3


@pytest.mark.parametrize("tiles", [3, 200])
def test_gathers(tiles):
    def gathers(table, rows, each):
        return (
            table[rows],
            table.at[:, rows].get(mode="fill"),
            table[rows[0], rows[1] % 6],
            jnp.take_along_axis(table, each, 0),
            jax.vmap(lambda at: lax.dynamic_slice_in_dim(table, at, 3))(rows[0]),
        )

    rows = integers(4, 25, dtype=np.int32, low=-3, high=43)
    each = integers(8, 6, 5, dtype=np.int32, low=0, high=40)
    plans = check(gathers, integers(40, 6, 5, high=99), rows, each, target=chip(tiles))
    assert len(plans) == 5


@pytest.mark.parametrize(("tiles", "proportion"), [(2, 0.001), (200, 0.6)])
def test_scatters(tiles, proportion):
    def scatters(table, rows, updates):
        at = table.at[rows]
        return (
            (at.add(updates), at.subtract(updates), at.max(updates), at.min(updates, mode="clip")),
            at.multiply(jnp.sign(updates + 0.5)),
            table.at[3::-1, rows[0] % 5].set(updates[:4, 0]),
            table.at[jnp.arange(9)[::-1]].set(updates[:9]),
            jax.vmap(lambda t, u, i: t.at[i].add(u))(table.T, updates.T, rows + jnp.c_[:5]),
        )

    operands = integers(11, 5), integers(600, dtype=np.int32, high=13), integers(600, 5)
    plans = check(scatters, *operands, target=chip(tiles), available_memory_proportion=proportion)
    splits = "serial_lookups" if tiles == 2 else "lookup_split"
    assert any(getattr(plan, splits) > 1 for plan in plans)


def test_scatter_reduce_and_its_gradients():
    def reductions(src, index, initial):
        def one(src, how, **given):
            return ipusim.scatter_reduce(src, index, reduction=how, **given)

        kinds = ("sum", "max", "min", "mul", "none", "mean")
        values = [(one(src, how, size=9), one(src, how, initial=initial)) for how in kinds]
        return values, jax.grad(lambda src: one(src, "max", size=9).sum())(src)

    operands = integers(60, 3), integers(60, dtype=np.int32, low=0, high=7), integers(9, 3)
    compiled = tiled(reductions, chip(30))
    assert_trees_close(compiled(*operands), jax.jit(reductions)(*operands))


def test_half_partials_give_a_larger_but_bounded_error():
    a, b = (np.abs(normal(16, 4096, seed=seed)).astype(np.float16) for seed in (1, 2))
    exact = a.astype(np.float64) @ b.T.astype(np.float64)

    def error(partials):
        product = tiled(lambda a, b: a @ b.T, chip(4), partials=partials)(a, b)
        return np.abs(np.asarray(product) / exact - 1).max()

    assert 2 * error("float32") < 2**-9.9 < error("float16") < 0.02


def test_half_partials_saturate_under_ipu_numerics():
    a, machine = np.full((1, 64), 100, np.float16), chip(1)
    signs = np.repeat([1, -1], 32).astype(np.float16)
    on_host = tiled(jnp.dot, machine, partials="float16")(a, a[0] * signs)
    on_ipu = tiled(jnp.dot, machine, partials="float16", numerics="ipu")(a, a[0] * signs)
    assert np.isinf(on_host) and on_ipu == -65504
    assert np.isnan(
        tiled(jnp.dot, machine, partials="float16", half_overflow="nan")(a, a[0] * signs)
    )
    assert tiled(jnp.dot, machine, numerics="ipu")(a, a[0] * signs) == 0


def layer(w, x):
    return jax.nn.softmax(jnp.tanh(x @ w) @ w.T).mean(0)


def test_a_large_op_is_shared_out_among_the_devices():
    x, compiled = integers(256, 256), tiled(jnp.matmul)
    assert f'"tiles"={jax.device_count()}' in compiled.lower(x, x).as_text()
    for _ in range(40):  # Enough queued collectives would deadlock JAX 0.10.
        result = compiled(x, x)
    np.testing.assert_array_equal(result, x @ x)


@pytest.fixture
def share_everything(monkeypatch):
    monkeypatch.setattr(tile_axis, "_MIN_SHARED_WORK", 0)


def test_every_kind_of_op_can_be_shared_out(share_everything):
    def everything(table, rows, image):
        found = table[rows] * 2
        convolved = lax.conv(image, image[:, :, :3], (1,), "SAME")
        added = table.at[rows].add(found), table[:, 0].at[rows].max(found[:, 1])
        return added, found.sum(0), found.T @ found, convolved

    operands = integers(9, 22), integers(300, dtype=np.int32, high=9), integers(2, 3, 200)
    check(everything, *operands, target=chip(23))


def test_jax_can_transform_a_tiled_function(share_everything):
    w, x = normal(20, 30), normal(4, 9, 20)

    def gradient(function):
        return jax.grad(lambda w, x: function(w, x)[0])

    compiled, expected = tiled(layer, chip(8)), jax.vmap(gradient(layer), (None, 0))(w, x)
    assert_trees_close(gradient(compiled)(w, x[0]), expected[0], tolerance=1e-4)
    assert_trees_close(jax.pmap(gradient(compiled), in_axes=(None, 0))(w, x), expected, 1e-4)


def test_inside_a_scan():
    def unrolled(w, xs):
        return lax.scan(lambda h, x: (jnp.sign(h @ w + x), h.sum()), xs[0], xs)

    check(unrolled, integers(24, 24), integers(3, 8, 24), target=chip(16))


def test_the_program_hardly_grows_with_the_tile_count():
    shapes = [jax.ShapeDtypeStruct((256, 256), np.float32)] * 2
    few, many = (tiled(layer, chip(n)).lower(*shapes).as_text().count("\n") for n in (64, 4096))
    assert many < 2 * few


@pytest.mark.parametrize("replicas", [2, 8])
def test_replicas(replicas):
    def step(x):
        return lax.psum((x @ x.T).sum(0), "r")

    x = integers(replicas, 70, 64)
    options = ipusim.Options(execution="tiled")
    actual = ipusim.pmap(step, "r", target=chip(32), options=options)(x)
    assert_trees_close(actual, jax.vmap(step, axis_name="r")(x), tolerance=0)


def test_the_report_lists_the_ops_that_ran_whole():
    report = tiled(lambda x: jnp.sort(x @ x).sum()).report(normal(8, 8))
    (note,) = report.notes
    assert "sort" in note and "matmul" not in note and note in str(report)


@pytest.mark.parametrize("execution", ["fused", "tiled"])
def test_complex_numbers_have_a_largest_and_a_smallest(execution):
    real, imaginary = np.random.default_rng(0).integers(-9, -5, (2, 3, 70))
    x = (real + 1j * imaginary).astype(np.complex64)
    options = ipusim.Options(execution=execution)
    largest, smallest = ipusim.jit(lambda x: (x.max(1), (-x).min()), options=options)(x)
    np.testing.assert_array_equal(largest, x.max(1))
    assert smallest == (-x).min()
