"""Long sums of 16-bit terms. The mean gradient of mean(x @ w) for x = 1 is exactly 1."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim import popart

HALVES = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def linear(w, x):
    return (x @ w).astype("float32").mean()


def gradient(loss, w, x, **options):
    trainer = ipusim.Trainer(loss, optax.sgd(1.0), options=ipusim.Options(**options))
    return -np.asarray(trainer.step(trainer.init(w), x)[0].params, float)


@HALVES
@pytest.mark.parametrize(
    "options",
    [
        {"accumulation": 3000},
        {"accumulation": 1000, "replicas": 3},
        {"replicas": 3000},
        {"batch_serialization": 3000},
        {"batch_serialization": 3000, "batch_serialization_context": "forward"},
        {"matmul_serialization": ("input_channels", 3000)},
        {"accumulation": 3000, "offload": ("accumulators",)},
        {"accumulation": 1500, "replicas": 2, "shard_optimizer_state": True},
    ],
    ids="-".join,
)
def test_gradients_do_not_stall(dtype, options):
    found = gradient(linear, jnp.zeros((2, 1), dtype), jnp.ones((3000, 2), dtype), **options)
    np.testing.assert_allclose(found, 1, atol=0.01)


@HALVES
def test_a_loops_gradient_does_not_stall(dtype):
    def loss(w, x):
        return jax.lax.map(lambda row: row @ w, x).astype("float32").mean()

    found = gradient(loss, jnp.zeros(2, dtype), jnp.ones((3000, 2), dtype))
    np.testing.assert_allclose(found, 1, atol=0.01)


@HALVES
def test_losses_and_anchors_do_not_stall(dtype):
    def loss(w, x):
        return ipusim.name(x @ w, "y").mean()

    trainer = ipusim.Trainer(loss, optax.sgd(0.0), options=ipusim.Options(accumulation=4096))
    result = trainer.run(trainer.init(jnp.ones(1, dtype)), jnp.ones((4096, 1), dtype), {"y": "sum"})
    assert (result.loss, result.anchors["y"].item()) == (1, 4096)
    assert result.anchors["y"].dtype == dtype


def test_float16_accumulators_stall_and_take_half_the_memory():
    w, x = jnp.zeros(2, "float16"), jnp.ones((8192, 2), "float16")
    assert gradient(linear, w, x, accumulation=8192, accumulator_dtype="float16")[0] == 0.25

    def peak(dtype):
        options = ipusim.Options(accumulation=4, accumulator_dtype=dtype)
        shapes = (jax.ShapeDtypeStruct((n, 2048), "float16") for n in (2048, 4))
        report = ipusim.Trainer(linear, optax.sgd(1.0), options=options).report(*shapes)
        return report.peak_tile_bytes

    assert peak("float32") - peak("float16") > 0.9 * 2 * 2048**2 / 1472


def test_an_overflow_names_the_accumulators_type():
    def loss(weights, x):
        for w in weights:
            x = x @ w
        return x.astype("float32").mean()

    weights = [jax.ShapeDtypeStruct((4096, 4096), "float16")] * 8
    trainer = ipusim.Trainer(loss, optax.sgd(1.0), options=ipusim.Options(accumulation=4))
    report = trainer.report(weights, jax.ShapeDtypeStruct((16, 4096), "float16"))
    assert not report.fits
    assert {"accumulator_dtype": "float16"} in [fix.changes for fix in report.fixes if fix.fits]


def test_the_error_for_an_overflow_does_too():
    small = dataclasses.replace(ipusim.target("gc200"), bytes_per_tile=1024)
    options = ipusim.Options(accumulation=2, when_out_of_memory="raise")
    trainer = ipusim.Trainer(linear, optax.sgd(1.0), target=small, options=options)
    with pytest.raises(ipusim.Error, match='accumulator_dtype="float16"'):
        trainer.step(trainer.init(jnp.zeros(2, "bfloat16")), jnp.ones((2, 2), "bfloat16"))


@pytest.mark.parametrize("option", ["accumulation", "device_iterations"])
def test_jaxs_gradient_of_a_split_function_does_not_stall(option):
    f, x = ipusim.jit(lambda w, x: x @ w, options={option: 1024}), jnp.ones((1024, 2), "bfloat16")
    slope = jax.grad(lambda w: f(w, x).astype("float32").mean())(jnp.zeros(2, "bfloat16"))
    assert slope.tolist() == [1, 1]


def test_the_option_says_when_it_has_no_effect():
    with pytest.warns(ipusim.IpusimWarning, match="accumulator_dtype has no effect"):
        gradient(linear, jnp.zeros(2), jnp.ones((2, 2)), accumulator_dtype="float16")


@pytest.mark.parametrize(
    ("stated", "total"), [("FLOAT", 4096), ("FLOAT16", 2048), ("UNDEFINED", 2048)]
)
def test_poparts_accumulator_type_is_obeyed(stated, total):
    b = popart.Builder()
    x = b.addInputTensor("FLOAT16", [1])
    w = b.addInitializedInputTensor(np.zeros(1, np.float16))
    loss = b.aiGraphcore.identityloss([b.aiOnnx.mul([x, w])], popart.ReductionType.Sum)
    options = popart.SessionOptions()
    options.enableGradientAccumulation, options.accumulationFactor = True, 4096
    optimizer = popart.SGD(
        {"defaultLearningRate": (1.0, True)},
        accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum.Separate,
        accumType=getattr(popart.DataType, stated),
    )
    device = popart.DeviceManager().createCpuDevice()
    flow = popart.DataFlow(1, [loss])
    session = popart.TrainingSession(
        b.getModelProto(), flow, loss, optimizer, device, userOptions=options
    )
    session.prepareDevice()
    session.weightsFromHost()
    session.run(popart.PyStepIO({x: np.ones((4096, 1), np.float16)}, session.initAnchorArrays()))
    session.weightsToHost()
    read = {w: np.zeros(1, np.float16)}
    session.readWeights(popart.PyWeightsIO(read))
    assert read[w] == -total
