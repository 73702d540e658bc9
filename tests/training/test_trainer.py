import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipusim
from ipusim import Anchor, gradient_of
from tests.checks import assert_trees_close
from tests.training.models import BATCH, PARAMS, loss_fn, predict, train, train_with_optax, trainer

CLIPPED_ADAMW = optax.chain(
    optax.clip_by_global_norm(0.5), optax.adamw(optax.cosine_decay_schedule(0.05, 10))
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulation": 4},
        {"replicas": 4},
        {"replicas": 8, "accumulation": 2},
    ],
    ids=str,
)
def test_steps_equal_optax_on_the_global_batch(options):
    assert_trees_close(train(trainer(CLIPPED_ADAMW, **options)), train_with_optax(CLIPPED_ADAMW))


@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.polyak_sgd(), optax.MultiSteps(optax.adafactor(0.1), 2)],
    ids=["lbfgs", "polyak", "multi_steps"],
)
def test_unusual_optimizers(optimizer):
    assert_trees_close(train(trainer(optimizer)), train_with_optax(optimizer), 1e-4)


def test_device_iterations_are_steps_in_explicit_loops():
    looped = trainer(CLIPPED_ADAMW, device_iterations=3, accumulation=2)
    batch = jax.tree.map(lambda x: np.concatenate([x] * 3), BATCH)
    params, (loss,) = train(looped, 1, batch=batch)
    expected, losses = train_with_optax(CLIPPED_ADAMW)
    assert_trees_close((params, loss), (expected, sum(losses) / 3))
    text = looped.ir(PARAMS, batch)
    assert "role=steps" in text and "role=micro_batches" in text and "host_load" in text


def test_anchors():
    looped = trainer(optax.sgd(0.0), device_iterations=2, accumulation=2, replicas=2)
    state, weights = looped.init(PARAMS), PARAMS["hidden"]
    hidden = np.tanh(BATCH["x"] @ weights["w"] + weights["b"]).reshape(2, 2, 2, 2, 5)
    wanted = {
        "h": "all",
        "batch/x": Anchor("EveryN", 2),
        "loss": "final",
        gradient_of("out"): "sum",
        gradient_of("h"): "all",
    }
    anchors = looped.run(state, BATCH, wanted).anchors
    assert_trees_close(anchors["h"], hidden)
    assert_trees_close(anchors["batch/x"], BATCH["x"][8:].reshape(2, 2, 2, 3))
    errors = predict(PARAMS, BATCH["x"]) - BATCH["y"]
    assert_trees_close(anchors["loss"], (errors[12:] ** 2).reshape(2, -1).mean(1))
    # Each of the two steps contributes the gradient of its own mean.
    assert_trees_close(
        anchors[gradient_of("out")].sum(0) / 2, jax.grad(loss_fn)(PARAMS, BATCH)["out"]
    )
    assert_trees_close(anchors[gradient_of("h")].reshape(16, 5), errors @ PARAMS["out"].T / 8)


def test_model_state_keys_and_aux():
    def noisy(params, batch, state, key):
        mean = 0.9 * state["mean"] + 0.1 * batch["x"].mean(0)
        return loss_fn(params, batch), {"mean": mean}, {"noise": jax.random.normal(key)}

    stateful = trainer(loss=noisy, arguments={"has_aux": True}, accumulation=2, replicas=2)
    state, draws, mean = stateful.init(PARAMS, {"mean": np.zeros(3, np.float32)}), [], 0
    assert stateful.verify(state, BATCH).tensors > 5
    for _ in range(2):
        state, (_, aux) = stateful.step(state, BATCH)
        draws += aux["noise"].ravel().tolist()
        for half in np.split(BATCH["x"], 2):
            mean = 0.9 * mean + 0.1 * half.mean(0)
    assert len(set(draws)) == 8
    assert_trees_close(state.model_state["mean"], mean)


def test_frozen_weights_keep_their_values_and_have_no_optimizer_state():
    frozen = trainer(optax.adamw(0.1), arguments={"frozen": ["hidden"]})
    params, _ = train(frozen)
    head = lambda out, batch: loss_fn({**PARAMS, "out": out}, batch)  # noqa: E731
    out, _ = train_with_optax(optax.adamw(0.1), params=PARAMS["out"], loss=head)
    assert_trees_close(params, {**PARAMS, "out": out})
    assert len(jax.tree.leaves(frozen.init(PARAMS).optimizer_state)) == 3


def test_weighted_micro_batches_give_the_gradient_of_a_masked_mean():
    def masked(params, batch):
        errors = ((predict(params, batch["x"]) - batch["y"]) ** 2).sum(1)
        return (errors * batch["mask"]).sum() / batch["mask"].sum()

    batch = {**BATCH, "mask": np.float32([0] * 5 + [1] * 9 + [0, 1])}  # one part is empty
    arguments = {"micro_batch_weight": lambda batch: batch["mask"].sum()}
    weighted = trainer(loss=masked, arguments=arguments, accumulation=2, replicas=2)
    expected = train_with_optax(optax.sgd(0.1), batch=batch, loss=masked)
    assert_trees_close(train(weighted, batch=batch), expected)
    assert weighted.verify(PARAMS, batch).largest_difference < 1e-5


def test_partial_gradients_go_straight_into_their_accumulator():
    def tied(w, x):
        return (jnp.tanh(x @ w) @ w @ w).sum()

    tying = trainer(loss=tied, accumulation=2)
    w = PARAMS["hidden"]["w"][:, :3]
    (loop,) = (op for op in tying.inspect(w, BATCH["x"]).program.ops() if op.kind == "loop")
    body = loop.attrs["body"]
    adds = [op for op in body.ops if op.kind == "add" and op.output.shape == (3, 3)]
    assert len(adds) == 3 and adds[0].inputs[0] in body.inputs
    assert [op.inputs[0] for op in adds[1:]] == [op.output for op in adds[:2]]
    expected = train_with_optax(optax.sgd(0.1), 1, w, BATCH["x"], lambda w, x: tied(w, x) / 2)
    assert_trees_close(train(tying, 1, w, BATCH["x"]), expected)


def test_loss_scaling_saves_small_half_gradients():
    def tiny(w, x):
        return (w * x).astype(jnp.float32).mean() * 1e-7

    w, x = np.zeros(4, np.float16), np.ones((8, 4), np.float16)
    for scale, expected in ((None, 0), (2.0**20, -0.025)):
        optimizer = ipusim.optimizers.SGD(1e6, loss_scaling=scale)
        np.testing.assert_allclose(train(trainer(optimizer, tiny), 1, w, x)[0], expected, rtol=0.01)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def dropped(params, batch, key):
        return loss_fn(params, {**batch, "x": batch["x"] * jax.random.bernoulli(key, 0.5, (3,))})

    first = trainer(CLIPPED_ADAMW, dropped, replicas=2, seed=7)
    state, _ = first.step(first.init(PARAMS), BATCH)
    first.save(state, tmp_path / "run.safetensors")
    second = trainer(CLIPPED_ADAMW, dropped, replicas=2)
    resumed = second.restore(tmp_path / "run.safetensors", jax.eval_shape(lambda: PARAMS))
    assert_trees_close(second.step(resumed, BATCH), first.step(state, BATCH), 0)


def test_replacing_the_optimizer():
    traces = []

    def counted(params, batch):
        traces.append(1)
        return loss_fn(params, batch)

    own = trainer(ipusim.optimizers.SGD(0.5), counted)
    state = own.init(PARAMS)
    own.step(state, BATCH)
    state = own.replace_optimizer(state, ipusim.optimizers.SGD(0.1))
    assert_trees_close(own.step(state, BATCH)[0].params, train_with_optax(optax.sgd(0.1), 1)[0])
    assert len(traces) == 1
    with pytest.raises(ipusim.Error, match="structure"):
        own.replace_optimizer(state, optax.adam(0.1))


def test_verify_names_the_first_tensor_that_differs():
    def spoil(program):
        op = next(op for op in program.ops() if op.kind == "reduce" and op.output.shape == (5,))
        op.attrs["op"] = "max"

    with pytest.raises(ipusim.VerificationError, match="gradient of hidden/b"):
        trainer(passes={"backward": spoil}).verify(PARAMS, BATCH)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: train(trainer(loss=lambda p, b: predict(p, b["x"]))), r"scalar.*\(16, 2\)"),
        (lambda: train(trainer(loss=lambda p, b: (loss_fn(p, b), 1))), "has_aux"),
        (lambda: trainer().init({"count": np.arange(3)}), "'count' has the type int32"),
        (lambda: train(trainer(accumulation=3, replicas=2)), r"16 = 6 x 2 \+ 4.*12 or 18"),
        (lambda: trainer().run(trainer().init(PARAMS), BATCH, ["hiden/w"]), "mean 'hidden/w'"),
        (lambda: trainer().run(trainer().init(PARAMS), BATCH, [gradient_of("step")]), "never"),
        (
            lambda: trainer().run(trainer().init(PARAMS), BATCH, {"h": Anchor("every_n", 2)}),
            "divide",
        ),
        (lambda: trainer(arguments={"frozen": ["hiden"]}).init(PARAMS), "names 'hiden'"),
        (lambda: train(trainer(loss=lambda p: 0.0)), "takes .params, batch."),
        (lambda: trainer(optax.adam(1)).step(trainer().init(PARAMS), BATCH), "another structure"),
        (lambda: trainer().step(PARAMS, BATCH), "takes the state"),
        (lambda: ipusim.Trainer(loss_fn, optax.adam), "is no optimizer"),
    ],
)
def test_bad_input(act, message):
    with pytest.raises(ipusim.Error, match=message):
        act()


def test_a_new_shape_traces_the_optimizer_again():
    rate = [1.0]
    optimizer, options = optax.sgd(lambda _: rate[0]), {"accumulation": 2}
    trainer = ipusim.Trainer(lambda w, x: (w + x).mean(), optimizer, options=options)
    state = trainer.init(jnp.zeros(()))
    assert trainer.step(state, jnp.ones(4))[0].params == -1
    rate[0] = 0.5
    assert trainer.step(state, jnp.ones(8))[0].params == -0.5
