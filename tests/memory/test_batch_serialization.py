import jax
import jax.numpy as jnp
import numpy as np
import onnx.parser
import pytest

import ipusim
from tests.checks import assert_trees_close, normal
from tests.memory.networks import (
    BATCH,
    MIXING,
    SEPARABLE,
    jitted,
    network,
    ops_of,
    options,
    trained,
    trainer,
)


def loops(program):
    return [op for op in program.ops() if op.attrs.get("role") == "batch_serialization"]


def reference(loss, params, batch):
    return jax.jit(jax.value_and_grad(loss))(params, batch)


@pytest.mark.parametrize("name", SEPARABLE)
def test_the_batch_axis_is_followed_through_a_layer_and_its_gradient(name):
    loss, params, batch = network(["dense", name, "dense"])
    program = trainer(loss, batch_serialization=2).inspect(params, batch).program
    (loop,) = loops(program)
    assert not program.notes
    assert loop.attrs["count"] == 2
    # Only sums leave the loop, so no activation exists for the whole batch.
    assert len(loop.outputs) == loop.attrs["carried"]


@pytest.mark.parametrize(
    ("names", "run", "context", "method"),
    [
        (["time_major", "attention", "dropout", "relu", "surrogate"], trained, "forward", "loop"),
        (["recurrent", "scanned_layers", "branch", "cumulative"], trained, "backward", "loop"),
        (["grouped_convolution", "pool", "time_major", "windows"], jitted, "backward", "static"),
        (["time_major", "looked_up", "halves", "surrogate"], trained, "forward", "dynamic"),
    ],
)
def test_values_and_gradients_stay(names, run, context, method):
    loss, params, batch = network(names)
    fields = {"batch_serialization_context": context, "shard_method": method}
    actual, program = run(loss, params, batch, batch_serialization=2, **fields)
    assert_trees_close(actual, reference(loss, params, batch), 1e-4)
    assert bool(loops(program)) == (method == "loop")
    assert not program.notes


@pytest.mark.parametrize("name", MIXING)
def test_an_op_that_mixes_samples_is_left_whole_and_named(name):
    loss, params, batch = network(["dense", name, "dense"])
    program = trainer(loss, batch_serialization=2).inspect(params, batch).program
    assert len(loops(program)) > 1
    assert program.notes
    assert all("networks.py" in note and "(layer_1)" in note for note in program.notes)


@pytest.mark.parametrize("context", ["backward", "forward"])
def test_batch_norm_uses_the_whole_batch_and_the_user_is_warned(context):
    loss, params, batch = network(["dense", "batch_norm", "dense"])
    with pytest.warns(ipusim.IpusimWarning, match="left batch_norm .* whole, because it mixes"):
        actual, program = trained(
            loss, params, batch, batch_serialization=4, batch_serialization_context=context
        )
    assert_trees_close(actual, reference(loss, params, batch), 1e-4)
    assert any(op.kind == "reduce" and len(op.inputs[0].shape) == 3 for op in program.main.ops)


@pytest.mark.filterwarnings("ignore::ipusim.IpusimWarning")
def test_a_custom_gradient_that_mixes_samples_sees_the_whole_batch():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))

    def loss(w, x):
        return jnp.sin(clip(x @ w)).sum()

    w, x = normal(3, 3), normal(BATCH, 3)
    actual, program = trained(
        loss, w, x, batch_serialization=2, batch_serialization_context="forward"
    )
    assert_trees_close(actual, reference(loss, w, x))
    assert "left call" in program.notes[0]


def test_a_masked_mean_keeps_forward_and_backward_in_one_loop():
    def loss(w, batch):
        errors = jnp.tanh(jnp.tanh(batch["x"] @ w) @ w).sum(-1)
        return (errors * batch["mask"]).sum() / batch["mask"].sum()

    batch = {"x": normal(8, 3), "mask": np.float32([1, 0] * 4)}
    program = trainer(loss, batch_serialization=4).inspect(normal(3, 3), batch).program
    (loop,) = loops(program)
    assert len(loop.outputs) == loop.attrs["carried"]


def test_a_shared_weight_has_one_total_which_is_the_accumulator():
    def loss(w, x):
        for _ in range(3):
            x = jnp.tanh(x @ w)
        return x.mean()

    w, x = normal(5, 5), normal(8, 5)
    actual, program = trained(loss, w, x, batch_serialization=2, accumulation=2)
    assert_trees_close(actual, reference(loss, w, x))
    (loop,) = loops(program)
    assert [y.shape for y in loop.outputs].count(w.shape) == 1
    (step,) = (graph for graph in program.graphs() if loop in graph.ops)
    assert not [op for op in step.ops if op.kind == "add" and op.output.shape == w.shape]


@pytest.mark.parametrize("order", [1, -1])
def test_a_plain_function_has_its_batch_found_among_square_arrays(order):
    def f(*arguments):
        x, first, second = arguments[::order]
        return jnp.tanh(jnp.tanh(x @ first) @ second)

    arguments = [normal(4, 4, seed=n) for n in range(3)]
    g = ipusim.jit(f, options=options(batch_serialization=2))
    assert_trees_close(g(*arguments), f(*arguments))
    program = g.inspect(*arguments).program
    assert len(loops(program)) == 1
    assert [op.output.shape for op in ops_of(program, "matmul")] == [(2, 4)] * 2


def test_bad_input_is_refused():
    loss, params, batch = network(["dense"])
    with pytest.raises(ipusim.Error, match=r"=3 does not divide the 4 samples.*\[1, 2, 4\]"):
        trainer(loss, batch_serialization=3).report(params, batch)
    with pytest.raises(ipusim.Error, match="does not divide the 2 samples of a micro-batch"):
        trainer(loss, batch_serialization=4, accumulation=2).report(params, batch)
    with pytest.raises(ipusim.Error, match="needs an input with a batch axis"):
        ipusim.jit(jnp.sin, options=options(batch_serialization=2))(1.0)


def test_options_that_have_nothing_to_act_on_say_so():
    idle = options(shard_method="static", batch_serialization_context="forward")
    notes = ipusim.jit(jnp.sin, options=idle).inspect(1.0).program.notes
    assert [note.split()[0] for note in notes] == ["batch_serialization_context", "shard_method"]


def test_an_onnx_model_is_serialised():
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        rows (float[4, 3, 2] x) => (float[4, 6] y)
        <float[2, 2] w = {1, 2, 3, -4}, int64[2] flat = {-1, 2}, int64[2] wide = {4, 6}> {
            rows = Reshape(x, flat)
            product = MatMul(rows, w)
            shares = Softmax(product)
            y = Reshape(shares, wide)
        }""")
    x = normal(4, 3, 2)
    model = ipusim.load(proto, options=options(batch_serialization=2))
    expected = jax.nn.softmax(x @ np.float32([[1, 2], [3, -4]])).reshape(4, 6)
    assert_trees_close(model.run({"x": x})["y"], expected)
    assert "batch_serialization" in model.ir()


@pytest.mark.parametrize(("transform", "mixes"), [(jnp.fft.rfft, False), (jnp.fft.rfft2, True)])
def test_a_spectrum_is_serialised_unless_it_is_taken_over_the_samples(transform, mixes):
    def magnitudes(x):
        return jnp.abs(transform(jnp.tanh(x)))

    x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)
    f = ipusim.jit(magnitudes, options=ipusim.Options(batch_serialization=2))
    assert bool(f.inspect(x).program.notes) == mixes
    if not mixes:
        np.testing.assert_allclose(f(x), magnitudes(x), atol=1e-5)
