import jax.numpy as jnp
import numpy as np
import pytest

import ipusim
from ipusim.ir import Builder, Spec
from ipusim.ir.axes import Reduce
from ipusim.ir.transforms.memory.sharding import Offset, ShardingPlan, Split, shard
from tests.checks import normal
from tests.memory.networks import ops_of, options

METHODS = ["loop", "static", "dynamic"]
X, W = normal(6, 6), normal(6, 6, seed=1)  # square, so that no axis can be guessed from a shape


def start():
    b = Builder()
    return b, b.stream("x", X.shape), b.variable("w", W)


def run(b):
    return ipusim.compile(b, options=options()).run({"x": X})


def kinds(b):
    return [op.kind for op in b.graph.ops]


@pytest.mark.parametrize("method", METHODS)
def test_a_matmul_splits_along_the_axis_that_the_plan_states(method):
    b, x, w = start()
    plans = [{x: Split(0)}, {x: Split(1)}, {w: Split(1)}]
    products = [b.matmul(x, w, name=name) for name in "mkn"]
    for product, inputs in zip(products, plans, strict=True):
        b.output(product)
        shard(b.graph, product, ShardingPlan(3, inputs, method))

    shapes = [tuple(t.shape for t in op.inputs) for op in ops_of(b.program(), "matmul")]
    expected = [((2, 6), (6, 6)), ((6, 2), (2, 6)), ((6, 6), (6, 2))]
    assert sorted(shapes) == sorted(expected * (1 if method == "loop" else 3))
    telltale = {"loop": "loop", "static": "slice", "dynamic": "dynamic_slice"}
    assert [m for m, kind in telltale.items() if kind in kinds(b)] == [method]
    for value in run(b).values():
        np.testing.assert_allclose(value, X @ W, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_an_output_plan_feeds_the_next_op_and_the_loss_stays_the_loss(method):
    b, x, w = start()
    product = b.matmul(x, w)
    hidden = b.op("tanh", product)
    loss = b.reduce(hidden, name="loss")
    b.output(loss)
    b.output(b.gradients(loss, [w])[0], "dw")

    plan = ShardingPlan(2, {x: Split(0)}, method)
    for result in (product, hidden, loss):
        plan = shard(b.graph, result, plan)

    assert not {"concat", "dynamic_update"} & set(kinds(b))
    assert kinds(b).count("loop") == (method == "loop")
    assert {op.output.shape for op in ops_of(b.program(), "tanh")} == {(3, 6)}
    got = run(b)
    np.testing.assert_allclose(got["loss"], np.tanh(X @ W).sum(), rtol=1e-5)
    np.testing.assert_allclose(got["dw"], X.T @ (1 - np.tanh(X @ W) ** 2), atol=1e-5)


def test_a_result_that_others_read_is_still_concatenated_and_has_its_gradient():
    b, x, w = start()
    product = b.matmul(x, w, name="product")
    loss = b.reduce(b.op("sin", product))
    b.output(product)
    b.output(b.gradients(loss, [product])[0], "gradient")
    shard(b.graph, b.graph.ops[:3], ShardingPlan(2, {x: Split(0)}))
    got = run(b)
    np.testing.assert_allclose(got["product"], X @ W, atol=1e-5)
    np.testing.assert_allclose(got["gradient"], np.cos(X @ W), atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_own_ops_with_offsets_means_and_rescaling(method):
    b, x, _ = start()
    seed = b.variable("seed", 10)

    def opaque(name, function, result, *operands):
        op = b.emit(
            "opaque", *operands, name=name, function=lambda *a: [function(*a)], results=(result,)
        )
        b.output(op.output, name)
        return op.output

    scalar = Spec((), X.dtype)
    noisy = opaque("noisy", lambda x, seed: x + seed.astype(x.dtype), x.spec, x, seed)
    mean = opaque("mean", jnp.mean, scalar, x)
    rescaled = opaque("rescaled", jnp.mean, scalar, x)
    inputs = {x: Split(0), seed: Offset(100)}
    outputs = {noisy: Split(0), mean: Reduce("mean"), rescaled: Reduce("sum", scale=1 / 3)}
    shard(b.graph, list(outputs), ShardingPlan(3, inputs, method, outputs))

    got = run(b)
    np.testing.assert_allclose(got["noisy"], X + np.repeat([10, 110, 210], 2)[:, None], rtol=1e-6)
    np.testing.assert_allclose([got["mean"], got["rescaled"]], X.mean(), rtol=1e-5)


def test_every_reduction_starts_from_its_neutral_value():
    b, x, _ = start()
    below = b.sub(x, 10.0)
    whole = b.op("cast", below, dtype="int32")
    signs = b.op("gt", x, -1.0)
    cases = {
        "max": (below, (X - 10).max(0)),
        "min": (b.op("neg", whole), (-(X - 10).astype(np.int32)).min(0)),
        "mul": (x, X.prod(0)),
        "square_add": (x, (X * X).sum(0)),
        "and": (signs, (X > -1).all(0)),
        "or": (b.op("not", signs), (X <= -1).any(0)),
    }
    for op, (operand, _) in cases.items():
        b.output(result := b.reduce(operand, [0], op, name=op))
        shard(b.graph, result, ShardingPlan(3, {operand: Split(0)}))
    for op, value in run(b).items():
        np.testing.assert_allclose(value.astype(float), cases[op][1], rtol=1e-5)


def test_halves_add_up_in_float32():
    b = Builder()
    x = b.variable("x", [2048] + [1] * 64, "float16")
    b.output(total := b.reduce(x, name="total"))
    shard(b.graph, total, ShardingPlan(65, {x: Split(0)}))
    assert ipusim.compile(b).run()["total"] == 2112


def test_shards_have_their_own_settings_and_keep_ordering_constraints():
    b, x, w = start()
    last, middle, first = b.op("cos", w), b.op("exp", x), b.op("sin", w)
    b.order(first, middle)
    b.order(middle, last)
    for result in (first, middle, last):
        b.output(result)
    plan = ShardingPlan(
        2,
        {x: Split(1)},
        "static",
        shard_settings=[{"priority": 1.0}, {"priority": 2.0}],
        pre_settings={"priority": 3.0},
        post_settings={"priority": 4.0},
    )
    shard(b.graph, middle, plan)

    program = ipusim.compile(b, options=options()).inspect().program
    found = [(op.kind, op.settings.priority) for op in program.ops() if op.kind != "reshape"]
    sharded = [("slice", 3), ("slice", 3), ("exp", 2), ("exp", 1), ("concat", 4)]
    assert found == [("sin", 0), *sharded, ("cos", 0)]
    assert all(op.origin.file == __file__ for op in program.ops())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ShardingPlan(4, {x: Split(0)}), "4 shards do not divide axis 0.*divisor of 6"),
        (lambda x: ShardingPlan(2, {x: Split(2)}), "has no axis 2"),
        (lambda x: ShardingPlan(0, {x: Split(0)}), "positive integer"),
        (lambda x: ShardingPlan(2, {x: 0}), "maps a tensor to Split or Offset"),
        (lambda x: ShardingPlan(2, {x: Split(0)}, "loops"), "Did you mean 'loop'"),
        (lambda x: ShardingPlan(2, {x: Split(0)}, pre_settings={"ipus": 1}), "mean 'ipu'"),
        (lambda x: ShardingPlan(2, {}, shard_settings=[{"ipu": 0}, {"ipu": 1}]), "one body"),
        (lambda x: ShardingPlan(2, {}, "static", shard_settings=[{}] * 3), "list of 1 or 2"),
        (lambda x: Reduce("median"), "Unknown reduction"),
    ],
)
def test_a_bad_plan_is_refused(make, message):
    with pytest.raises(ipusim.Error, match=message):
        make(start()[1])


def test_an_op_that_cannot_be_sharded_is_refused_and_the_graph_is_left_alone():
    b, x, w = start()
    flipped, wave = b.op("reverse", x, axes=[0]), b.op("sin", x)
    summed = b.op("all_reduce", x, groups=[[0]])
    before = list(b.graph.ops)
    rows = {x: Split(0)}
    for op, plan, message in [
        (flipped, ShardingPlan(2, rows), "reverse at .*test_sharding.py.* cannot be sharded"),
        (summed, ShardingPlan(2, rows), "exactly once"),
        (wave, ShardingPlan(2, {w: Split(0)}), "neither slices nor offsets"),
        (wave, ShardingPlan(2, rows, outputs={wave: Split(1)}), "Check the plan's axes"),
        (x, ShardingPlan(2, rows), "is no op of graph main"),
    ]:
        with pytest.raises(ipusim.Error, match=message):
            shard(b.graph, op, plan)
        assert b.graph.ops == before
