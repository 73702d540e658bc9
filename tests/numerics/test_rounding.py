import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim.lowering.xla.numerics.rounding import round_to

HALF = np.float16
STOCHASTIC = {"numerics": "ipu", "stochastic_rounding": True}


def on_ipu(function, **options):
    return ipusim.jit(
        function, options=ipusim.Options(**{"numerics": "ipu", "verify_passes": True, **options})
    )


def random(shape, dtype=HALF, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", [HALF, jnp.bfloat16, np.float32])
def test_each_result_is_rounded_as_numpy_rounds_it(dtype):
    def chain(x, y):
        return ((x * y + x) * y - y * y).astype(np.float32)

    x, y = random(5000, dtype), random(5000, dtype, seed=1)
    np.testing.assert_array_equal(on_ipu(chain)(x, y), chain(x, y))


@pytest.mark.parametrize("dtype", [HALF, ipusim.fp8.float8_143, ipusim.fp8.float8_152])
def test_nearest_rounding_at_every_value_and_every_tie(dtype):
    dtype = np.dtype(dtype)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype("f4")
    values = np.sort(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    rounded = jax.jit(lambda x: round_to(x, None, dtype, "saturate", False))(x)
    np.testing.assert_array_equal(np.asarray(rounded).astype("f4"), x.astype(dtype).astype("f4"))


@pytest.mark.parametrize(("mode", "big"), [("saturate", 65504), ("nan", np.nan)])
def test_overflow_follows_the_option_in_every_kind_of_op(mode, big):
    def overflowing(x):
        return [
            x[0] + x[1],
            -(x[0] * x[1]),
            jnp.exp(x[0]),
            x.sum(),
            x @ x,
            jnp.cumsum(x)[1],
            (x.astype(np.float32) * 2).astype(HALF)[0],
            ipusim.scatter_reduce(x, [0, 0])[0],
            jnp.zeros(1, HALF).at[np.zeros(2, int)].add(x)[0],
            jnp.convolve(x, x)[0],
            jax.lax.fori_loop(0, 3, lambda i, total: total + x[0], x[0]),
        ]

    results = on_ipu(overflowing, half_overflow=mode)(np.full(2, 60000, HALF))
    np.testing.assert_array_equal(results, np.array([big, -big] + [big] * 9, HALF))


def test_overflow_starts_half_a_step_above_the_largest_and_spares_masks():
    cast = on_ipu(lambda x: x.astype(HALF) + HALF(1), half_overflow="nan")
    np.testing.assert_array_equal(
        cast(np.float32([65519, 65520, -np.inf])), [65504, np.nan, -np.inf]
    )


def test_stochastic_rounding_is_unbiased_down_to_subnormals():
    values = np.float32([1 + 2**-12, -1 - 3 * 2**-12, 2.3 * 2**-24, -0.1 * 2**-24, 2047.9, 0.5, 0])
    count = 40_000
    rounded = on_ipu(lambda x: x.astype(HALF), **STOCHASTIC)(np.tile(values, (count, 1)))
    for value, draws in zip(values, np.asarray(rounded, np.float64).T, strict=True):
        assert len(set(draws)) == (1 if HALF(value) == value else 2)
        spacing = draws.max() - draws.min()
        assert spacing <= np.spacing(HALF(abs(value)))
        assert abs(draws.mean() - value) <= 4 * draws.std() / count**0.5


def test_the_bits_repeat_for_a_seed_and_are_independent_otherwise():
    def twice(x, y):
        return x.astype(HALF) > 1, y.astype(HALF) > 1

    x = np.full(20_000, 1 + 2**-11, np.float32)
    first, again, other = (on_ipu(twice, **STOCHASTIC, seed=s)(x, x) for s in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    draws = np.array([first[0], first[1], other[0], np.roll(first[0], 1), np.roll(first[0], 256)])
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.03


def test_every_trip_of_nested_control_flow_draws_afresh():
    def count_up(x):
        def add(i, total):
            return jax.lax.cond(i >= 0, lambda t: t + HALF(2**-13), lambda t: t, total)

        def outer(carry):
            return carry[0] + 1, jax.lax.fori_loop(0, 32, add, carry[1])

        return jax.lax.while_loop(lambda carry: carry[0] < 32, outer, (0, x))[1]

    ones = np.ones(500, HALF)
    assert np.all(on_ipu(count_up)(ones) == 1)
    ups = (np.asarray(on_ipu(count_up, **STOCHASTIC)(ones), np.float64) - 1) * 1024
    # 1024 independent draws with one chance in eight.
    assert ups.mean() == pytest.approx(128, abs=2)
    assert ups.std() == pytest.approx((1024 * 7 / 64) ** 0.5, rel=0.15)


def test_replicas_with_different_data_keep_identical_weights():
    def step(weights, data):
        return weights - jax.lax.pmean(data * weights, "i") * HALF(1e-4)

    run = ipusim.pmap(step, "i", options=ipusim.Options(**STOCHASTIC))
    weights = np.asarray(run(np.ones((4, 1000), HALF), random((4, 1000))))
    assert (weights == weights[0]).all()
    assert (weights != 1).any()


def test_training_draws_afresh_each_step_and_resumes_bit_for_bit(tmp_path):
    def loss(params, batch):
        return -jnp.sum(params["w"] * batch.mean())

    trainer = ipusim.Trainer(loss, optax.sgd(2**-13), options=ipusim.Options(**STOCHASTIC))
    params, batch = {"w": np.ones(500, HALF)}, np.ones(2, HALF)

    def train(state):
        for _ in range(32):
            state, _ = trainer.step(state, batch)
        return state

    halfway = train(trainer.init(params))
    trainer.save(halfway, tmp_path / "c")
    weights = np.asarray(trainer.params(train(halfway))["w"])
    resumed = trainer.params(train(trainer.restore(tmp_path / "c", params)))["w"]
    np.testing.assert_array_equal(resumed, weights)
    ups = (weights.astype(float) - 1) * 1024
    assert ups.mean() == pytest.approx(8, abs=0.5)
    assert ups.std() == pytest.approx(7**0.5, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 2, "accumulation": 2, "device_iterations": 2, "merge_updates": "all"},
        {"replicas": 4, "shard_optimizer_state": True, "merge_updates": "all"},
        {"offload": ("weights", "optimizer_state"), "floating_point_checks": True},
        {"ipus_per_replica": 2, "pipeline": True, "accumulation": 4, "merge_updates": "all"},
        {"recompute": "all", "batch_serialization": 2, "execution": "tiled"},
    ],
)
def test_small_updates_add_up_under_other_transforms(options):
    def loss(params, batch):
        return -jnp.mean(jnp.sum((batch * params["a"]) * params["b"], axis=1, dtype=np.float32))

    chosen = ipusim.Options(**STOCHASTIC, **options, verify_passes=True)
    trainer = ipusim.Trainer(loss, ipusim.optimizers.SGD(2**-13, momentum=0), options=chosen)
    state = trainer.init({"a": np.ones(500, HALF), "b": np.ones(500, HALF)})
    for _ in range(64 // chosen.device_iterations):
        state, _ = trainer.step(state, np.ones((8, 500), HALF))
    ups = (np.asarray(trainer.params(state)["a"], np.float64) - 1) * 1024
    assert ups.mean() == pytest.approx(8, abs=0.5)
    assert ups.std() == pytest.approx(7**0.5, rel=0.15)


def test_rounding_shows_in_the_ir_and_costs_nothing_in_the_report():
    def layer(x):
        return jnp.tanh(x @ x) + x

    x, rounding = random((16, 16)), on_ipu(layer, **STOCHASTIC)
    assert rounding.ir(x).count("round_to") == 3
    assert rounding.report(x).cycles == ipusim.jit(layer).report(x).cycles


def test_gradients_pass_through_rounding():
    def loss(x):
        return jnp.sum(jax.nn.relu(x * x - HALF(1)))

    x = random(50)
    gradient = jax.grad(on_ipu(loss, **STOCHASTIC))(x)
    np.testing.assert_allclose(gradient, jax.grad(loss)(x), rtol=2e-3)


def test_64_bit_types_are_narrowed():
    def program(x, n):
        total = jax.lax.fori_loop(0, 2, lambda i, t: t + jnp.sort(x)[i], jnp.float64(1))
        noise = jax.random.uniform(jax.random.key(0), dtype=np.float64)
        return total - 1, n * 2**20, jnp.take(n, jnp.argmax(x)), noise

    x, n = np.array([1e-10, 2e-10]), np.array([1, 2**12])
    with jax.enable_x64():
        with pytest.warns(ipusim.IpusimWarning, match="uint64 was not narrowed"):
            total, product, taken, noise = on_ipu(program)(x, n)
        assert abs(noise - program(x, n)[3]) < 1e-6
        with pytest.raises(ipusim.Error, match="does not fit in int32"):
            on_ipu(lambda n: n + 2**40)(n)
    assert (total.dtype, total) == (np.float32, 0)
    assert (product.dtype, product.tolist(), taken) == (np.int32, [2**20, 0], 2**12)
