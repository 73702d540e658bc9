"""Every front end takes an `Options`, and trains with the same step."""

import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from ipusim import popart, popxl
from tests.checks import normal
from tests.popart.running import Model, device, options

X, W = normal(8, 6), normal(6, 6)
LARGE = np.full(4, 60000, np.float16)


def doubled_in_popxl(given):
    ir = popxl.Ir()
    with ir.main_graph:
        x, y = popxl.h2d_stream((4,), popxl.float16), popxl.d2h_stream((4,), popxl.float16)
        popxl.ops.host_store(y, popxl.ops.host_load(x) * 2)
    with popxl.Session(ir, "ipu_model", options=given) as session:
        return session.run({x: LARGE})[y]


def doubled_in_popart(given):
    m = Model()
    x = m.input(LARGE)
    y = m.onnx.add([x, x])
    flow = popart.DataFlow(1, [y])
    session = popart.InferenceSession(m.builder.getModelProto(), flow, device(), options=given)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(m.inputs, anchors))
    return anchors[y]


@pytest.mark.parametrize("doubled", [doubled_in_popxl, doubled_in_popart])
def test_a_session_takes_options(doubled):
    assert np.isinf(doubled(ipusim.Options())).all()
    assert (doubled(ipusim.Options(numerics="ipu")) == 65504).all()
    assert (doubled({"numerics": "ipu"}) == 65504).all()
    with pytest.warns(ipusim.IpusimWarning, match="replicas has no effect here"):
        assert doubled(ipusim.Options(replicas=2)).shape == (4,)
    with pytest.raises(ipusim.Error, match=r"takes an ipusim\.Options"):
        doubled("ipu")


@pytest.mark.parametrize("own", [{}, {"recompute": "all", "offload": ("optimizer_state",)}])
def test_popart_and_a_trainer_take_the_same_step(own):
    def loss(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w).mean()

    split = ipusim.Options(accumulation=2, replicas=2)
    trainer = ipusim.Trainer(loss, ipusim.optimizers.SGD(0.1, momentum=0.9), options=split)
    state = trainer.init(W)

    m = Model()
    x, w = m.input(X[:2]), m.weight(W)
    y = m.onnx.tanh([m.onnx.matmul([m.onnx.tanh([m.onnx.matmul([x, w])]), w])])
    mean = m.graphcore.identityloss([y], popart.ReductionType.Mean)
    given = options(
        enableGradientAccumulation=True,
        accumulationFactor=2,
        enableReplicatedGraphs=True,
        replicatedGraphCount=2,
        accumulationAndReplicationReductionType=popart.ReductionType.Mean,
    )
    sgd = popart.SGD({"defaultLearningRate": (0.1, True), "defaultMomentum": (0.9, True)})
    session = popart.TrainingSession(
        *(m.builder.getModelProto(), popart.DataFlow(1, [mean]), mean, sgd, device(2)),
        userOptions=given,
        options=ipusim.Options(**own),
    )
    session.prepareDevice()
    session.weightsFromHost()
    for _ in range(3):
        state, _ = trainer.step(state, X)
        session.run(popart.PyStepIO({x: X.reshape(2, 2, 2, 6)}, session.initAnchorArrays()))
    session.weightsToHost()
    trained = np.empty_like(W)
    session.readWeights(popart.PyWeightsIO({w: trained}))
    assert ("remote_load" in session.ir()) == bool(own)
    np.testing.assert_allclose(trained, state.params, atol=1e-6)
    assert np.abs(trained - W).max() > 1e-3
