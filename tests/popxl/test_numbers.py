"""Optimizer steps, float8, random numbers and the helpers on the host."""

import ml_dtypes
import numpy as np
import pytest

from ipusim import popart, popxl
from ipusim.popxl import dtypes, fp8_utils, ops, random_seed, utils
from ipusim.popxl.ops import var_updates as updates
from tests.checks import normal
from tests.popxl.running import assert_same, evaluate, gradients, session, stored

T, X = normal(3), normal(3, seed=1)
V = X * X + 0.1


def test_updates_overwrite_their_first_operand():
    c = popxl.constant
    cases = [
        (updates.copy_var_update_, X),
        (updates.accumulate_, T + X),
        (lambda t, x: updates.accumulate_(t, x, c([0.5])), T + X / 2),
        (lambda t, x: updates.accumulate_square_(t, x, 2), T + 2 * X**2),
        (lambda t, x: updates.accumulate_mean_(t, x, c(3)), (3 * T + X) / 4),
        (lambda t, x: updates.accumulate_moving_average_(t, x, 0.9), 0.9 * T + 0.1 * X),
        (lambda t, x: updates.accumulate_moving_average_square_(t, x, c(0.5)), (T + X**2) / 2),
        (lambda t, x: updates.accumulator_scale_(t, 3), 3 * T),
        (lambda t, x: updates.accumulator_scale_(ops.add_(t, c(np.nan)), 0), 0 * T),
        (lambda t, x: updates.accumulator_zero_(t), 0 * T),
        (
            lambda t, x: updates.sparse_accumulate_(t, x, c([2, 0, 2]), f=2.0, W=t),
            T + 2 * np.array([X[1], 0, X[0] + X[2]]),
        ),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(4.0), 0.1), T - 0.15 * X),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(4.0), c(0.1), 1.0), T - 0.05 * X),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(0.0), 0.1), T - 0.1 * X),
        (lambda t, x: updates.adam_var_update(t, x, c(9.0), c(4.0), 0.1, c(0.0)), T - 0.1 * X),
    ]

    def build():
        targets = [popxl.variable(T) for _ in cases]
        return [(t, case[0](t, c(X))) for t, case in zip(targets, cases, strict=True)]

    for (target, returned), (_, expected) in zip(evaluate(build), cases, strict=True):
        assert_same(target, expected)
        assert_same(returned, expected)


def test_updaters_advance_the_step_and_correct_the_bias():
    def build():
        m, v, step = popxl.variable(T), popxl.variable(V), popxl.variable(1)
        half = popxl.variable(X, popxl.float16)
        return (
            updates.adam_updater(m, v, half),
            updates.lamb_updater(m, v, half, step, 0.5, 0.9, popxl.constant(0.99), 0.1),
            updates.adamax_updater(m, v, time_step=step),
            *(step, m),
        )

    plain, corrected, adamax, step, m = evaluate(build)
    assert_same(plain, T / np.sqrt(V))
    expected = T / (1 - 0.9**2) / (np.sqrt(V / (1 - 0.99**2)) + 0.1) + X / 2
    assert_same(corrected, expected.astype(np.float16), 2e-3)
    assert_same(adamax, T / (1 - 0.9**3) / V)
    assert step == 3 and np.array_equal(m, T)


@pytest.mark.parametrize(("dtype", "largest"), [(popxl.float8_143, 240), (popxl.float8_152, 57344)])
def test_float8_on_the_host(dtype, largest):
    data = np.array([0.75, -largest / 2, 1e6], np.float32)
    for gives_nan, last in [(True, np.nan), (False, largest / 2)]:
        packed = utils.host_pow2scale_cast_to_fp8(data, dtype, 1, gives_nan)
        assert packed.dtype == dtype.as_numpy() and (packed.view("u1")[2] == 0x80) == gives_nan
        assert_same(
            utils.host_pow2scale_cast_from_fp8(packed, popxl.float32, -1), [*data[:2], last]
        )
    small = normal(1000) / 2**20
    error, scale = fp8_utils.host_fp8_mse_scale(small, dtype)
    packed = utils.to_numpy(small, dtype, log2_scale=scale, nan_on_overflow=False)
    measured = np.mean(
        (utils.host_pow2scale_cast_from_fp8(packed, popxl.double, -scale) - small) ** 2
    )
    assert measured < 0.01 * np.mean(small**2) and 0.5 < error / measured < 2
    assert fp8_utils.host_fp8_mse_scale_pb(small, dtype) == scale
    for mistake in (
        lambda: utils.host_pow2scale_cast_to_fp8(data.astype(int), dtype),
        lambda: utils.host_pow2scale_cast_to_fp8(data, popxl.half),
        lambda: utils.host_pow2scale_cast_from_fp8(data, popxl.half),
        lambda: fp8_utils.host_fp8_mse_scale(data.astype(float), dtype),
    ):
        with pytest.raises(RuntimeError):
            mistake()


def test_float8_ops_multiply_by_the_scale():
    image = np.arange(18.0).reshape(1, 2, 3, 3) % 5
    kernel = np.arange(16.0).reshape(2, 2, 2, 2) % 3

    def build():
        scale = popxl.variable(2)
        x, w = popxl.variable(image, popxl.float8_143), popxl.constant(kernel, popxl.float8_152)
        halves = [popxl.constant(each, popxl.half) for each in (image, kernel)]
        packed = ops.pow2scale_cast_to_fp8(popxl.constant(X), scale, popxl.float8_143)
        return (packed, ops.pow2scale_cast_from_fp8(packed, -scale, popxl.float32)), [
            (ops.matmul_pow2scaled(x, x, scale), halves[0] @ halves[0]),
            (
                ops.conv_pow2scaled(x, w, scale, padding=(1,) * 4),
                ops.conv(*halves, padding=(1,) * 4),
            ),
            (
                ops.conv_transpose_pow2scaled(x, w, scale, (2, 1)),
                ops.conv_transpose(*halves, (2, 1)),
            ),
        ]

    (packed, unpacked), products = evaluate(build)
    rounded = (X * 4).astype(ml_dtypes.float8_e4m3fnuz)
    assert packed.dtype == dtypes.np_dtype_float8_143 and packed.tobytes() == rounded.tobytes()
    assert_same(unpacked, rounded.astype(np.float32) / 4)
    for scaled, plain in products:
        assert_same(scaled, plain * 4)


def test_a_scale_out_of_range_stops_the_run():
    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream((), popxl.float8_152)
        stored(ops.pow2scale_cast_from_fp8(ops.host_load(source), popxl.variable(32), popxl.half))
    inputs = {source: utils.to_numpy(1.0, popxl.float8_152)}
    with session(ir) as running, pytest.raises(popart.poplar_application_runtime_error):
        running.run(inputs)
    ir._pb_ir.getSessionOptions().throwIfLog2ScaleTensorNotInRange = False
    with session(ir) as running:
        assert len(running.run(inputs)) == 1


def test_random_ops_depend_on_the_seed_alone():
    def build():
        seed, ones = popxl.variable(popxl.create_seeds(0)), popxl.variable(np.ones((40, 50)))
        return {
            "seed": seed,
            "children": ops.split_random_seed(seed, 3),
            "dropout": gradients(lambda x, seed: ops.dropout(x, seed, 0.2), [ones, seed], 1, [0]),
            "rows": ops.shaped_dropout(ones, seed, (40, 1), 0.5),
            "uniform": ops.random_uniform(seed, (2000,), -1, 3, popxl.half),
            "normal": ops.random_normal(seed, (2000,), 5, 2),
        }

    found = evaluate(build)
    words = np.array([found["seed"], *found["children"]])
    assert (len(set(words[:, 0])), len(set(words[:, 1]))) == (1, 4)
    dropped, (gradient,) = found["dropout"]
    assert set(dropped.ravel()) == {0, 1.25} and np.array_equal(dropped, gradient)
    assert np.mean(dropped == 0) == pytest.approx(0.2, abs=0.03)
    assert set(found["rows"].mean(1)) == {0, 2}
    uniform, gaussian = found["uniform"], found["normal"]
    assert uniform.dtype == np.float16 and -1 <= uniform.min() < -0.9 and 2.9 < uniform.max() <= 3
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((5, 2), abs=0.15)


def test_seeds_on_the_host():
    seeds = popxl.create_seeds(3, 4, batches_per_step=2, replicas=5)
    draws = np.random.default_rng(7).integers(0, 2**64, (2, 5), np.uint64)
    assert (seeds.shape, seeds.dtype) == ((2, 5, 2), np.uint32)
    assert random_seed.two_uint32_to_uint64(*seeds[1, 4]) == draws[1, 4]
    assert random_seed.uint64_to_two_uint32(draws[0, 0]) == tuple(seeds[0, 0])
    with pytest.raises(ValueError):
        random_seed.uint64_to_two_uint32(2**64)
    with pytest.raises(ValueError):
        random_seed.two_uint32_to_uint64(0, -1)


def test_host_helpers():
    data = np.ones((2, 3), np.float32)
    assert utils.to_numpy(data.T).flags.c_contiguous
    assert utils.to_numpy(data, copy=False) is data is not utils.to_numpy(data)
    assert utils.to_numpy([1], downcast=False).dtype in utils.downcast_np_dtypes
    assert utils.table_to_string([["a", "bb"], [100, 2]]) == "a   | bb\n--------\n100 | 2 "
