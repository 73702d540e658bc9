"""A model costs the same through `ipusim.load` and PopART, whatever is done for XLA's sake."""

import numpy as np
import pytest

import ipusim
from ipusim import popart
from tests.checks import normal
from tests.onnx_models.models import (
    assert_matches_runtime,
    assert_same,
    load,
    parse,
    runtime_outputs,
)
from tests.popart.running import device

IMAGE = {"x": normal(2, 3, 5, 5)}


def batch_norm(channels):
    names = ("scale", "shift", "mean", "bias")
    model = parse(
        """g (float[2,3,5,5] x) => (y) {
            c = Conv(x, kernel, bias)
            n = BatchNormalization(c, scale, shift, mean, variance)
            y = Relu(n)
        }""",
        11,
        kernel=normal(channels, 3, 2, 2),
        variance=1 + np.abs(normal(channels)),
        **{name: normal(channels, seed=seed) for seed, name in enumerate(names)},
    )
    return model, IMAGE


def attention(batch=2, axis=2, opset=11):
    model = parse(
        f"""g (float[{batch},6,3] q, float[{batch},3,6] k, float[{batch},6,3] v, float[6] m)
        => (y) {{
            s = MatMul(q, k)
            scaled = Div(s, root)
            masked = Add(scaled, m)
            p = Softmax <axis = {axis}> (masked)
            y = MatMul(p, v)
        }}""",
        opset,
        root=np.float32(1.7),
    )
    inputs = {"q": normal(batch, 6, 3), "k": normal(batch, 3, 6), "v": normal(batch, 6, 3, seed=1)}
    return model, inputs | {"m": np.array([0, 0, 0, 0, -np.inf, -1e9], np.float32)}


def dense(width):
    text = """g (float[4,8] x) => (y) {
        h = Gemm <transB = 1> (x, w, b)
        t = Transpose(u)
        c = Identity(b)
        p = MatMul(h, t)
        y = Add(p, c)
    }"""
    weights = {"w": normal(width, 8), "b": normal(width), "u": normal(width, width) / width}
    return parse(text, 11, **weights), {"x": normal(4, 8)}


def embedding():
    text = "g (int64[4] ids) => (y) { next = Add(ids, one) y = Gather(table, next) }"
    return parse(text, 11, table=normal(300, 8), one=np.int64(1)), {"ids": np.arange(4)}


def one_node(text, **weights):
    return parse(f"g (float[2,3,5,5] x) => (y) {{ {text} }}", 11, **weights), IMAGE


MODELS = {
    "abs": lambda: one_node("y = Abs(x)"),
    "transposed convolution": lambda: one_node("y = ConvTranspose(x, k)", k=normal(3, 2, 2, 2)),
    "scaled bias": lambda: one_node(
        "f = Flatten(x) y = Gemm <beta = 2.0> (f, w, b)", w=normal(75, 20), b=normal(20)
    ),
    "stored indices": lambda: one_node("y = Gather <axis = 2> (x, i)", i=np.arange(128) % 5),
    "batch norm": lambda: batch_norm(4),
    "wide batch norm": lambda: batch_norm(1100),
    "attention": attention,
    "attention of one sample": lambda: attention(1),
    "small dense": lambda: dense(4),
    "dense": lambda: dense(64),
    "embedding": embedding,
}


@pytest.mark.parametrize("name", MODELS)
def test_one_model_has_one_cost(name):
    model, inputs = MODELS[name]()
    own = assert_matches_runtime(model, inputs).report()
    flow = popart.DataFlow(1, ["y"])
    other = popart.InferenceSession(model.SerializeToString(), flow, device()).report()
    assert (own.cycles, own.peak_tile_bytes) == (other.cycles, other.peak_tile_bytes)


def divided(program):
    return {op.output.shape for op in program.ops() if op.kind == "div"}


@pytest.mark.parametrize(
    ("batch", "axis", "opset", "reordered"),
    [(2, 2, 11, True), (1, 2, 13, True), (2, 1, 11, False), (2, 1, 13, False)],
)
def test_only_the_host_divides_attentions_result_for_its_scores(batch, axis, opset, reordered):
    prepared = assert_matches_runtime(*attention(batch, axis, opset)).inspect()
    assert (batch, 6, 6) in divided(prepared.program)
    assert all(np.prod(shape) == batch * 18 for shape in divided(prepared.runnable)) == reordered


def test_what_is_no_softmax_keeps_its_order():
    text = """g (float[6,6] s, float[6,2] v) => (y) {
        e = Exp(s)  sums = ReduceSum <axes = [1]> (e)  p = Div(e, sums)  y = MatMul(p, v)
    }"""
    inputs = {"s": np.full((6, 6), 85, np.float32), "v": np.full((6, 2), 10, np.float32)}
    assert_matches_runtime(parse(text, 11), inputs)


def test_ipu_numerics_keep_the_order_of_attention():
    model, inputs = attention()
    prepared = load(model, options={"numerics": "ipu"}).inspect(inputs)
    assert divided(prepared.runnable) == {(2, 6, 6)}


def stored_shapes(program):
    return {x.name.removeprefix("weights/"): x.shape for x in program.main.inputs}


@pytest.mark.parametrize("options", [{}, {"device_iterations": 2}, {"replicas": 2}])
def test_only_the_host_stores_weights_in_another_order(options):
    model = parse(
        """g (float[n,3,5,5] x) => (y, z) {
            c = Conv(x, kernel)
            f = Flatten(c)
            y = Gemm <transB = 1> (f, w)
            once = Conv(x, shared)
            z = Conv <pads = [1, 1, 1, 1]> (once, shared)
        }""",
        kernel=normal(4, 3, 2, 2),
        w=normal(7, 64),
        shared=normal(3, 3, 2, 2),
    )
    loaded = load(model, options=ipusim.Options(verify_passes=True, **options))
    for x in (normal(2, 3, 5, 5), normal(4, 3, 5, 5)):
        assert_same(loaded.run({"x": x}), runtime_outputs(model, {"x": x}))
    as_given = {"kernel": (4, 3, 2, 2), "w": (7, 64), "shared": (3, 3, 2, 2)}
    assert stored_shapes(loaded.inspect().program).items() >= as_given.items()
    for_xla = as_given | {"kernel": (2, 2, 3, 4), "w": (64, 7)}
    assert stored_shapes(loaded.inspect().runnable).items() >= for_xla.items()
    np.testing.assert_array_equal(loaded.weights["kernel"], normal(4, 3, 2, 2))


def test_a_check_that_costs_nothing_is_still_made():
    model, inputs = embedding()
    loaded = load(model)
    assert "checks" not in loaded.ir(inputs)
    with pytest.raises(ipusim.Error, match="range"):
        loaded.run({"ids": np.full(4, 299)})
