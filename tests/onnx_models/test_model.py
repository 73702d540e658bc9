"""`ipusim.load` as a user meets it."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import ipusim
from tests.checks import normal
from tests.onnx_models.models import (
    assert_matches_runtime,
    assert_same,
    load,
    parse,
    runtime_outputs,
)

W, X = normal(3, 5), normal(4, 3, seed=1)
DENSE = parse(
    """g (float[batch,3] x) => (float[batch,5] y) {
        [dense] h = Gemm <transB = 1> (x, w)
        d = Dropout(h)
        y = Relu(d)
    }""",
    w=W.T,
)
LOOKUP = parse(
    "g (int64[N] ids) => (float[N,5] rows, int64[N] squares) {"
    "[embed] rows = Gather(table, ids) [square] squares = Mul(ids, ids) }",
    table=normal(70000, 5),
)


@pytest.fixture(scope="module")
def dense():
    return load(DENSE)


def test_open_dimensions_follow_the_inputs_and_the_report_follows_the_last_run():
    loaded = load(DENSE)
    with pytest.raises(ipusim.Error, match=r"x: float32\[batch, 3\] has an unbound dimension"):
        loaded.report()
    for rows in (4, 2):
        np.testing.assert_allclose(loaded.run({"x": X[:rows]})["y"], (X[:rows] @ W).clip(0), 1e-5)
        assert f"float32[{rows},5]" in loaded.ir()
    assert loaded.report().cycles < loaded.report({"x": np.zeros((4096, 3))}).cycles


@pytest.mark.parametrize("shapes", [{"x": (8, 3)}, {"batch": 8}])
def test_shapes_bind_dimensions(shapes):
    loaded = load(DENSE, shapes=shapes)
    assert loaded.report().fits
    with pytest.raises(ipusim.Error, match=r"\(4, 3\).*float32\[8, 3\]"):
        loaded.run({"x": X})


def test_weights_are_arguments_and_ops_keep_their_node(dense):
    program = dense.inspect({"x": X}).program
    (matmul,) = [op for op in program.ops() if op.kind == "matmul"]
    assert matmul.origin.node == "dense"
    assert matmul.inputs[1] in program.main.inputs
    assert matmul.inputs[1].shape == (5, 3)


@pytest.mark.parametrize(
    "x",
    [np.asfortranarray(X), X.astype(float), X.astype(">f4"), X.tolist(), X[::-1].copy()[::-1]],
)
def test_arrays_as_people_save_them_give_the_same_result(dense, x):
    assert_same(dense.run({"x": x}), dense.run({"x": X}), 0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"X": X}, "no input 'X'. Did you mean 'x'"),
        ({}, "missing: x"),
        (X, "dictionary"),
        ({"x": X.T}, r"shape \(3, 4\)"),
        ({"x": X[0]}, r"shape \(3,\)"),
        ({"x": X.astype(int)}, "type int64"),
        ({"x": X.astype(str)}, "has the type"),
        ({"x": [[1.0], [2.0, 3.0]]}, "not an array"),
        ({"x": jax.ShapeDtypeStruct((4, 3), "float32")}, "needs arrays"),
    ],
)
def test_wrong_inputs_are_named(dense, inputs, message):
    with pytest.raises(ipusim.Error, match=message):
        dense.run(inputs)


@pytest.mark.parametrize("shapes", [{"z": (1, 3)}, {"x": (1, 4)}, {"x": (-1, 3)}, {"x": 3}, [1]])
def test_wrong_shapes_are_refused(shapes):
    with pytest.raises(ipusim.Error, match=r"shape|no input"):
        load(DENSE, shapes=shapes)


def test_int64_keeps_its_type_and_nothing_is_narrowed_or_clamped_in_silence():
    loaded = assert_matches_runtime(LOOKUP, {"ids": np.array([5, -1])})
    for ids, message in [
        ([2**40, 0], "'ids' holds 1099511627776, which does not survive narrowing"),
        ([70000, 0], "Gather node 'embed': an index is out of range"),
        ([69999, 0], "Mul node 'square': a 64-bit result does not survive narrowing"),
    ]:
        with pytest.raises(ipusim.Error, match=message):
            loaded.run({"ids": np.array(ids)})


def test_shape_arithmetic_is_done_in_true_int64():
    model = parse(
        """g (float[4,3] x) => (float[A,B] y, int64[2] big) {
            s = Shape(x)
            big = Mul(s, k)
            back = Div(big, k)
            flipped = Gather(back, order)
            y = Reshape(x, flipped)
        }""",
        k=2**40,
        order=[1, 0],
    )
    assert_matches_runtime(model, {"x": X})


def test_a_shape_that_arrives_at_run_time_compiles_per_value():
    model = parse(
        """g (float[4,3] x, float[2] half, int64[1] end) => (float[A,B] y) {
            scaled = Relu(half)
            twice = Add(scaled, scaled)
            shape = Cast <to = 7> (twice)
            r = Reshape(x, shape)
            y = Slice(r, one, end)
        }""",
        one=[1],
    )
    with pytest.raises(ipusim.Error, match="value of the input 'half' fixes a shape"):
        load(model).report()
    feeds = [
        {"x": X, "half": np.array(half, np.float32), "end": np.array([2**63 - 1])}
        for half in ([1, 3], [3, 1], [1, 3])
    ]
    assert "float32[1,6]" in assert_matches_runtime(model, *feeds).ir()


def test_a_model_of_doubles_keeps_them_and_leaves_jax_as_it_was():
    model = parse("g (double[4,3] x) => (double[4,5] y) { y = MatMul(x, w) }", w=W.astype(float))
    assert_matches_runtime(model, {"x": X.astype(float) / 3}, tolerance=1e-13)
    assert jnp.zeros(1).dtype == np.float32


def test_an_initializer_that_is_also_an_input_can_be_overridden():
    model = parse("g (float[4,3] x, float[5,3] w) => (y) { y = Gemm <transB = 1> (x, w) }", w=W.T)
    assert_matches_runtime(model, {"x": X}, {"x": X, "w": 2 * W.T}, {"x": X})


def test_replicas_share_out_the_batch():
    inputs = {"ids": np.arange(8)}
    loaded = load(LOOKUP, options=ipusim.Options(replicas=2, accumulation=2))
    assert_same(loaded.run(inputs), runtime_outputs(LOOKUP, inputs))
    with pytest.raises(ipusim.Error, match="out of range"):
        loaded.run({"ids": np.array([0] * 7 + [-70001])})


def test_random_operators_draw_afresh_and_repeat_with_the_seed():
    model = parse("g () => (float[4000] y) { y = RandomNormal <shape = [4000], mean = 3.0> () }")
    loaded = load(model)
    first, second = loaded.run({})["y"], loaded.run({})["y"]
    assert abs(first.mean() - 3) < 0.1 and abs(np.corrcoef(first, second)[0, 1]) < 0.1
    np.testing.assert_array_equal(load(model).run({})["y"], first)


def test_threads_share_a_model():
    loaded = load(DENSE)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: loaded.run({"x": k * X})["y"], range(16)))
    for k, result in enumerate(results):
        np.testing.assert_allclose(result, (k * X @ W).clip(0), 1e-5, 1e-5)


def test_loading_leaves_the_message_alone_and_sorts_its_nodes():
    shuffled = onnx.ModelProto.FromString(DENSE.SerializeToString())
    shuffled.graph.node.reverse()
    before = shuffled.SerializeToString()
    assert_same(load(shuffled).run({"x": X}), runtime_outputs(DENSE, {"x": X}))
    assert shuffled.SerializeToString() == before


def test_a_loaded_model_trains_with_its_stored_weights(dense):
    def loss(weights, batch):
        return jnp.mean(dense.apply(weights, batch)["y"] ** 2)

    trainer = ipusim.Trainer(loss, optax.sgd(0.1))
    state, _ = trainer.step(trainer.init(dense.weights), {"x": X})
    slope = jax.grad(lambda w: jnp.mean(jax.nn.relu(X @ w.T) ** 2))(W.T)
    np.testing.assert_allclose(trainer.params(state)["w"], W.T - 0.1 * slope, 1e-5)


def test_a_key_turns_dropout_on(dense):
    plain, dropped = (dense.apply({}, {"x": X}, key)["y"] for key in (None, jax.random.key(0)))
    kept = np.asarray(dropped > 0)
    assert 0 < kept.sum() < (plain > 0).sum()
    np.testing.assert_allclose(dropped[kept], 2 * plain[kept])


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (15, "n, m, v = BatchNormalization <training_mode = 1, momentum = 0.5>"),
        (9, "n, m, v, a, b = BatchNormalization <momentum = 0.5>"),
    ],
)
def test_a_trainer_carries_running_statistics_and_checks_its_batch(opset, call):
    model = parse(
        f"""g (int64[N] ids) => (float loss) {{
            x = Gather(table, ids)
            {call} (x, scale, shift, mean, variance)
            loss = ReduceL1 <keepdims = 0> (n)
        }}""",
        opset,
        table=X,
        **dict.fromkeys(("scale", "shift", "mean", "variance"), np.ones(3, np.float32)),
    )
    trainer = ipusim.Trainer(load(model), optax.sgd(0.0))
    state, batch = trainer.init(), {"ids": np.arange(4)}
    for _ in range(2):
        state, _ = trainer.step(state, batch)
    np.testing.assert_allclose(state.model_state["mean"], 0.25 + 0.75 * X.mean(0), 1e-5)
    np.testing.assert_allclose(state.model_state["variance"], 0.25 + 0.75 * X.var(0), 1e-5)
    assert trainer.report(None, batch).fits
    with pytest.raises(ipusim.Error, match="'ids' holds 4294967296"):
        trainer.step(state, {"ids": np.arange(4) + 2**32})


def test_a_model_with_a_fixed_batch_is_told_that_replicas_split_it():
    model = parse("g (float[4,2] x) => (float[4,2,1] y) { y = Reshape(x, s) }", s=[4, 2, 1])
    with pytest.raises(ipusim.Error, match="into 2 micro-batches"):
        load(model, options=ipusim.Options(replicas=2)).report()


def test_a_model_with_checks_is_prepared_again_under_options_that_split_the_batch():
    loaded, inputs = load(LOOKUP), {"ids": np.array([0, 1, 2, 1])}
    options = ipusim.Options(replicas=2)
    again = loaded.inspect(inputs).under(options)
    assert again.text() == load(LOOKUP, options=options).ir(inputs)
    assert_same(loaded.run(inputs), runtime_outputs(LOOKUP, inputs))


@pytest.mark.parametrize("shapes", [{}, {"x": (4, 3)}, {"x": (4, 3), "t": (1, 1)}])
@pytest.mark.parametrize("replicas", [1, 2])
def test_one_name_may_stand_for_two_sizes(shapes, replicas):
    model = parse("g (float[batch,3] x, float[batch,1] t) => (y) { y = Mul(x, t) }")
    loaded = load(model, shapes=shapes, options={"replicas": replicas})
    assert not shapes or loaded.report().fits
    np.testing.assert_array_equal(loaded.run({"x": X, "t": [[2]]})["y"], 2 * X)
