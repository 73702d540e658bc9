"""PopART sessions: the time to a first result, and a training step beside `ipusim.jit`."""

import itertools
import statistics

import jax
import numpy as np
import optax

import ipusim
from benchmarks.harness import compare, seconds, show
from ipusim import popart

BATCH, WIDTHS = 256, (784, 512, 512, 10)
RANDOM = np.random.default_rng(0)


def ready(builder, anchors, inputs, loss=None, optimizer=None):
    """A function that runs a session once."""
    arguments = builder.getModelProto(), popart.DataFlow(1, anchors)
    device = popart.DeviceManager().createIpuModelDevice({})
    if loss:
        session = popart.TrainingSession(*arguments, loss, optimizer, device)
    else:
        session = popart.InferenceSession(*arguments, device)
    session.prepareDevice()
    session.weightsFromHost()
    stepio = popart.PyStepIO(inputs, session.initAnchorArrays())
    return lambda: session.run(stepio)


def one_operator(name, size, trains):
    builder, data = popart.Builder(), np.ones((size, size), np.float32)
    ids = [builder.addInputTensor(popart.TensorInfo(data)) for _ in range(1 + (name == "matmul"))]
    y = getattr(builder.aiOnnx, name)(ids)
    objective = (builder.aiGraphcore.identityloss([y]), popart.ConstSGD(0.1)) if trains else ()
    gradients = [popart.reservedGradientPrefix() + id for id in ids if trains]
    ready(builder, [y, *gradients], dict.fromkeys(ids, data), *objective)()


def popart_step(layers, data, labels):
    builder = popart.Builder()
    inputs = {builder.addInputTensor(popart.TensorInfo(each)): each for each in (data, labels)}
    x, truth = inputs
    for layer in layers:
        logits = builder.aiOnnx.gemm([x, *map(builder.addInitializedInputTensor, layer)])
        x = builder.aiOnnx.relu([logits])
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([logits]), truth])
    return ready(builder, [loss], inputs, loss, popart.Adam({"defaultLearningRate": (1e-3, True)}))


def jitted_step(layers, data, labels):
    optimizer = ipusim.optimizers.AdamW(1e-3)

    def loss_of(layers, x, labels):
        for weight, bias in layers:
            x = jax.nn.relu(logits := x @ weight + bias)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @ipusim.jit(donate_argnums=(0, 1))
    def update(layers, state, x, labels):
        loss, gradients = jax.value_and_grad(loss_of)(layers, x, labels)
        changes, state = optimizer.update(gradients, state, layers)
        return optax.apply_updates(layers, changes), state, loss

    held = [jax.tree.map(jax.numpy.array, layers), optimizer.init(layers)]

    def step():
        *held[:], loss = update(*held, data, labels)
        return loss

    return step


if __name__ == "__main__":
    for trains, kind in enumerate(("inference", "with gradients")):
        # Every shape is new, so nothing has been compiled before.
        cases = itertools.product(
            ("tanh", "matmul", "softmax"), range(3 + 3 * trains, 6 + 3 * trains)
        )
        times = [seconds(lambda case=case, t=trains: one_operator(*case, t)) for case in cases]
        detail = f"median; the first took {times[0]:.2f} s"
        show(f"One-operator PopART session, {kind}", statistics.median(times), 0.3, "s", detail)
    layers = [
        (np.float32(RANDOM.normal(0, rows**-0.5, (rows, columns))), np.zeros(columns, np.float32))
        for rows, columns in itertools.pairwise(WIDTHS)
    ]
    batch = RANDOM.random((BATCH, WIDTHS[0]), np.float32), RANDOM.integers(0, 10, BATCH, np.int32)
    compare(
        "PopART training step, MLP",
        popart_step(layers, *batch),
        "ipusim.jit",
        jitted_step(layers, *batch),
        1.15,
    )
