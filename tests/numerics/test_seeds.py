"""Stochastic rounding draws afresh in every step, in every front end."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim import popart, popxl
from tests.popart.running import device

ROUNDS = {"numerics": "ipu", "stochastic_rounding": True}
NUDGE = np.float16(1e-4)  # a tenth of the step between halves at 1
ONES = np.ones(1000, np.float16)


def assert_all_moved(w, steps):
    assert (np.asarray(w) > 1).all()
    assert np.mean(np.asarray(w, np.float64)) == pytest.approx(1 + steps * 1e-4, abs=2e-3)


@pytest.mark.parametrize("options", [{}, {"offload": ("weights",)}])
def test_an_integer_that_never_changes_is_no_seed(options):
    def step(w, overflows):
        return w + NUDGE, overflows + jnp.isinf(w).any().astype(jnp.int32)

    step = ipusim.jit(step, options=ROUNDS | options, donate_argnums=(0, 1))
    w, overflows = jnp.array(ONES), jnp.int32(0)
    for _ in range(300):
        w, overflows = step(w, overflows)
    assert_all_moved(w, 300)


def test_a_batch_that_is_streamed_in_parts_changes_the_bits():
    f = ipusim.jit(lambda x, ids: x + NUDGE, options=ROUNDS | {"accumulation": 2})
    first, again, other = (f(ONES, np.full(1000, n)) for n in (0, 0, 1))
    assert (first == again).all() and (first != other).any()


def test_a_trainer_draws_from_its_step():
    trainer = ipusim.Trainer(lambda w, x: -(w * x).sum(), optax.sgd(1.0), options=ROUNDS)
    state = trainer.init(ONES[:1])
    for _ in range(300):
        state, _ = trainer.step(state, np.full(1, NUDGE))
    assert state.params > 1.01


def test_a_built_program_draws_afresh_though_nothing_has_changed():
    def trained():
        b = ipusim.ir.Builder()
        w = b.variable("w", ONES[:1])
        b.update(w, b.add(w, NUDGE))
        program = ipusim.compile(b, options=ROUNDS)
        for _ in range(300):
            program.run()
        return program.read("w")

    assert trained() == trained() > 1.01


def test_popxl_draws_afresh_for_a_remote_variable():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer(ONES.shape, popxl.float16, 1)
        w = popxl.remote_variable(ONES.copy(), buffer, 0)
        popxl.ops.remote_store(buffer, 0, popxl.ops.remote_load(buffer, 0) + NUDGE)
    with popxl.Session(ir, "ipu_model", options=ipusim.Options(**ROUNDS)) as session:
        for _ in range(300):
            session.run()
    assert_all_moved(session.get_tensor_data(w), 300)


def popart_session(trains, **arguments):
    b = popart.Builder()
    x = b.addInputTensor(popart.TensorInfo("FLOAT16", [256]))
    y = b.aiOnnx.mul([x, b.addInitializedInputTensor(np.linspace(1, 2, 256).astype("float16"))])
    objective = b.aiGraphcore.identityloss([y], popart.ReductionType.Sum), popart.ConstSGD(1e-9)
    arguments["userOptions"] = popart.SessionOptions()
    arguments["userOptions"].enableStochasticRounding = True
    kind, objective = (
        (popart.TrainingSession, objective) if trains else (popart.InferenceSession, ())
    )
    session = kind(b.getModelProto(), popart.DataFlow(1, [y]), *objective, device(), **arguments)
    session.prepareDevice()
    session.weightsFromHost()

    def run():
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({x: np.full(256, 1.337, "float16")}, anchors))
        return anchors[y].tolist()

    return session, run


@pytest.mark.parametrize("trains", [False, True])
def test_popart_rounds_by_its_seed(trains):
    session, run = popart_session(trains)

    def seeded(seed):
        session.setRandomSeed(seed)
        return run()

    assert seeded(1) == seeded(1) != seeded(2) != run()
    assert seeded(1) != seeded(1 + 2**40)
    state, following = session.getRNGState(), run()
    session.setRNGState(state)
    assert run() == following
    first, again, other = (popart_session(trains, options={"seed": n})[1]() for n in (1, 1, 2))
    assert first == again != other
