"""Which inputs are split into micro-batches, and along which axis."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import optax
import pytest

import ipusim
from tests.checks import assert_trees_close, normal

pytestmark = pytest.mark.filterwarnings("error::ipusim.IpusimWarning")
SPLITS = [{"accumulation": 2}, {"replicas": 4}, {"device_iterations": 2, "replicas": 2}]
SQUARE, ROWS = normal(8, 8), normal(8, 8, seed=1)
contrastive = optax.softmax_cross_entropy_with_integer_labels


def split(function, batch_argnums=None, **options):
    options = ipusim.Options(**(options or {"accumulation": 2}))
    return ipusim.jit(function, options=options, batch_argnums=batch_argnums)


def from_a_state(w, h, x):
    return jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row),) * 2, h, x)


def recurrent(w, x):
    return jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row),) * 2, x[0] * 0, x)[1]


@pytest.mark.parametrize("options", SPLITS, ids="-".join)
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda memory, q: jax.nn.softmax(q @ memory.T) @ memory, (SQUARE, ROWS)),
        (lambda q, w: q @ w, (ROWS, SQUARE)),
        (lambda x, bias: x + bias, (ROWS, normal(8))),
        (lambda table, ids: table[ids], (SQUARE, np.arange(8)[::-1])),
        (lambda ws, x: jax.lax.scan(lambda h, w: (h * w, None), x, ws)[0], (SQUARE, ROWS)),
        (lambda x, y: x * y, (ROWS, SQUARE)),
        (lambda a, b: contrastive(a @ b.T, jnp.arange(len(a))), (ROWS, SQUARE)),
        (lambda x: x + jnp.arange(len(x))[:, None], (ROWS,)),
        (recurrent, (SQUARE / 3, normal(8, 4, 8))),
        (from_a_state, (SQUARE / 3, ROWS, normal(8, 8, 8))),
        (lambda x, labels: x[np.arange(len(x)), labels], (ROWS, np.arange(8)[::-1])),
        (lambda x, labels: x.at[jnp.arange(len(x)), labels].set(0), (ROWS, np.arange(8)[::-1])),
    ],
)
def test_only_what_is_treated_row_by_row_is_split(function, arguments, options):
    assert_trees_close(split(function, **options)(*arguments), jax.jit(function)(*arguments))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x / len(x),
        lambda x: x[(jnp.arange(len(x)) + 1) % len(x)],
        lambda x: x * np.arange(len(x), dtype="float32")[:, None],
    ],
)
def test_a_function_of_the_whole_batch_warns_until_the_batch_is_stated(function):
    expected = np.concatenate([function(ROWS[:4]), function(ROWS[4:])])
    with pytest.warns(ipusim.IpusimWarning, match="batch_argnums"):
        assert_trees_close(split(function)(ROWS), expected)
    assert_trees_close(split(function, batch_argnums=0)(ROWS), expected)


def test_a_trainer_warns_if_it_splits_time():
    trainer = ipusim.Trainer(
        lambda w, x: recurrent(w, x).mean(), optax.sgd(0.1), options={"accumulation": 2}
    )
    with pytest.warns(ipusim.IpusimWarning, match="If that axis is time"):
        trainer.step(trainer.init(SQUARE), normal(6, 4, 8))


def test_a_trainer_warns_if_it_splits_a_table():
    def loss(w, batch):
        return (batch["class_weights"][batch["y"]] * w).mean()

    trainer = ipusim.Trainer(loss, optax.sgd(0.1), options={"accumulation": 2})
    with pytest.warns(ipusim.IpusimWarning, match="looks up rows of batch/class_weights"):
        trainer.step(trainer.init(1.0), {"class_weights": normal(8), "y": np.arange(8)})


def test_a_function_that_fails_on_its_guessed_batch_names_the_way_out():
    with pytest.raises(ipusim.Error, match="batch_argnums"):
        split(lambda x: x.reshape(64).reshape(8, 8))(ROWS)


def rnn(time, batch):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[{time}, {batch}, 1] x) => (float[{time}, 1, {batch}, 1] y)
        <float[1,1,1] w = {{1}}, float[1,1,1] r = {{0.9}}> {{ y = RNN<hidden_size=1>(x, w, r) }}""")


@pytest.mark.parametrize(
    ("names", "stated"), [(("T", "Batch_size"), None), (("T", "N"), None), (("T", "N"), {"x": 1})]
)
def test_a_time_major_model_is_split_along_its_samples(names, stated):
    proto, feeds = rnn(*names), {"x": normal(6, 4, 1)}
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    model = ipusim.load(proto, batch_axes=stated, options=ipusim.Options(replicas=2))
    assert_trees_close(model.run(feeds)["y"], expected)
    assert model.report().samples == 4


def test_a_time_major_model_trains_as_it_does_unsplit():
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[time, batch, 1] x) => (float loss)
        <float[1,1,1] w = {1}, float[1,1,1] r = {0.9}> {
            y = RNN<hidden_size=1>(x, w, r)
            loss = ReduceMean<keepdims=0>(y)
        }""")
    model, batch = ipusim.load(proto), {"x": normal(6, 4, 1)}
    slopes = jax.grad(lambda weights: model.apply(weights, batch)["loss"])(model.weights)
    trainer = ipusim.Trainer(model, optax.sgd(1.0), options={"replicas": 2, "accumulation": 2})
    state, _ = trainer.step(trainer.init(), batch)
    assert_trees_close(state.params, jax.tree.map(jnp.subtract, model.weights, slopes))
    trainer.verify(model.weights, batch)


def test_an_input_can_be_stated_to_be_shared():
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 8] x, float[8, 8] w) => (float[N, 8] y) { y = MatMul(x, w) }""")
    for stated in (None, {"x": 0, "w": None}):
        model = ipusim.load(proto, batch_axes=stated, options=ipusim.Options(replicas=2))
        assert_trees_close(model.run({"x": ROWS, "w": SQUARE})["y"], ROWS @ SQUARE)


@pytest.mark.parametrize(
    ("stated", "message"), [({"z": 0}, "no input 'z'"), ({"x": 3}, "lacks it"), (1, "maps input")]
)
def test_bad_batch_axes_are_refused(stated, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.load(rnn("T", "N"), batch_axes=stated)
