"""Each `aiGraphcore` method, and its gradient, against plain JAX or NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ipusim
from ipusim import popart
from tests.popart.running import GRADIENT, SUM, Model, assert_same, normal, run, weights_of

X, Y, IMAGE = normal(4, 6), normal(4, 6, seed=1), normal(2, 4, 3, 3)
BITS = np.array([5, -3, 12], np.int32), np.array([6, 9, -1], np.int32)
PROBABILITIES, LABELS = np.asarray(jax.nn.softmax(X)), np.array([1, 5, 0, 1], np.int32)
START, PATCH = np.array([2], np.uint32), normal(4, 3)
EACH = popart.ReductionType.NoReduction
Scatter = popart.ScatterReduction


def case(method, operands, reference, *positional, **attributes):
    return method, operands, reference, positional, attributes


def picked(p, labels):
    return p[jnp.arange(4), labels]


def group_norm(x, scale, bias):
    groups = x.reshape(2, 2, -1)
    mean, inverse = (
        groups.mean(-1, keepdims=True),
        1 / jnp.sqrt(groups.var(-1, keepdims=True) + 1e-5),
    )
    y = ((groups - mean) * inverse).reshape(x.shape) * scale[:, None, None] + bias[:, None, None]
    return y, mean.ravel(), inverse.ravel()


def lstm(x, weights, biases, state):
    (h, c), outputs = state, []
    for row in x:
        f, i, g, o = jnp.concatenate([row, h], 1) @ weights + biases[:, None]
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        outputs.append(h := jax.nn.sigmoid(o) * jnp.tanh(c))
    return jnp.stack(outputs), c


def linear_spline(pseudo, sizes, is_open):
    position = pseudo * 4
    part = position - jnp.floor(position)
    return jnp.concatenate([1 - part, part], 1), position.astype(int) + jnp.arange(2)


FAMILIES = {
    "elementwise": [
        case("gelu", [X], jax.nn.gelu),
        case("geluerf", [X], lambda x: jax.nn.gelu(x, approximate=False)),
        case("swish", [X], jax.nn.silu),
        case("expm1", [X], jnp.expm1),
        case("log1p", [np.abs(X)], jnp.log1p),
        case("atan2", [X, Y], jnp.arctan2),
        case("fmod", [X, Y], jnp.fmod),
        case("remainder", [X, Y], jnp.remainder),
        case("round", [np.float32([0.5, -2.5, 1.2])], lambda x: x * 0 + np.float32([1, -3, 1])),
        case("nearbyint", [np.float32([0.5, -2.5, 1.7])], jnp.rint),
        case("bitwiseand", BITS, jnp.bitwise_and),
        case("bitwiseor", BITS, jnp.bitwise_or),
        case("bitwisexor", BITS, jnp.bitwise_xor),
        case("bitwisexnor", BITS, lambda a, b: ~(a ^ b)),
        case("bitwisenot", BITS[:1], jnp.invert),
        case("scale", [X], lambda x: 2.5 * x, 2.5),
        case("scaledadd", [X, Y], lambda x, y: 2 * x - 3 * y, 2, scale1=-3),
        case("incrementmod", [np.abs(BITS[0])], lambda x: (x + 2) % 7, 2, 7),
        case("nop", [X], lambda x: x),
        case("tensorremap", [X], lambda x: x, 0),
    ],
    "losses": [
        case("l1loss", [X], lambda x: 0.1 * jnp.abs(x).mean(), 0.1),
        case("l1loss", [X], lambda x: 2 * jnp.abs(x), 2, reduction=EACH),
        case("identityloss", [X], jnp.mean),
        case("identityloss", [X], jnp.sum, SUM),
        case("nllloss", [PROBABILITIES, LABELS], lambda p, y: -jnp.log(picked(p, y)).mean()),
        case("nllloss", [X, LABELS], lambda p, y: -picked(p, y), EACH, inputIsLogProbability=True),
        case(
            "nllloss",
            [PROBABILITIES, LABELS],
            lambda p, y: -jnp.log(picked(p, y))[1:3].mean(),
            ignoreIndex=1,
        ),
    ],
    "movement": [
        case("subsample", [X], lambda x: x[::2, ::4], [2, 4]),
        case("reshape", [X], lambda x: x.reshape(3, 8), [3, -1]),
        case("reverse", [X], lambda x: x[:, ::-1], [1]),
        case("slice", [X], lambda x: x[:, 1:4], [4], [1], [1]),
        case("depthtospace", [normal(1, 4, 1, 1)], lambda x: x.reshape(1, 1, 2, 2), 2),
        case("dynamicslice", [X, START], lambda x, _: x[:, 2:5], [1], [3]),
        case("dynamicupdate", [X, START, PATCH], lambda x, _, p: x.at[:, 2:5].set(p), [1], [3]),
        case("dynamicadd", [X, START, PATCH], lambda x, _, p: x.at[:, 2:5].add(p), [1], [3]),
        case("dynamiczero", [X, START], lambda x, _: x.at[:, 2:5].set(0), [1], [3]),
        case(
            "sequenceslice", [X, Y, START, START - 1, START], lambda x, y, *_: y.at[2:].set(x[1:3])
        ),
        case(
            "groupedgather", [X, LABELS[:, None]], lambda x, i: jnp.take_along_axis(x, i, 1), 1, 4
        ),
        case("sort", [X], lambda x: (-jnp.sort(-x, 0), jnp.argsort(-x, 0)), 0, descending=True),
        case("reducemedian", [X], lambda x: (jnp.sort(x)[:, 2], jnp.argsort(x)[:, 2]), [1], 0),
        case(
            "bucketize", [LABELS, np.int32([1, 4])], lambda x, e: jnp.searchsorted(e, x, "right"), 1
        ),
        case("scatterreduce", [X, LABELS], lambda x, i: jax.ops.segment_sum(x, i, 6), 6, 0),
        case(
            "scatterreduce",
            [X, LABELS, normal(6, 6)],
            lambda x, i, y: y.at[i].max(x),
            1,
            0,
            Scatter.Max,
        ),
        case(
            "groupedscatterreduce",
            [X.reshape(2, 2, 6), LABELS.reshape(2, 2)],
            jax.vmap(lambda x, i: jax.ops.segment_sum(x, i, 6)),
            6,
            1,
            group_size=2,
        ),
    ],
    "layers": [
        case("groupnormalization", [IMAGE, normal(4), normal(4, seed=1)], group_norm, 2),
        case("lstm", [normal(3, 2, 2), normal(4, 5, 3), normal(4, 3), normal(2, 2, 3)], lstm),
        case(
            "normalize_image",
            [normal(1, 2, 2, 3), normal(3), normal(3, seed=1)],
            lambda x, a, b: jnp.concatenate([(x * 2 - a) * b, x[..., :1] * 0], -1),
            2,
        ),
        case(
            "splinebasis", [np.float32([[0.1], [0.6]]), np.int32([5]), np.uint8([1])], linear_spline
        ),
        case(
            "splineweighting",
            [X, normal(6, 6, 2), normal(4, 1), LABELS[:, None]],
            lambda x, w, b, i: b * (x[:, None] @ w[i[:, 0]])[:, 0],
        ),
    ],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family):
    m, made = Model(), []
    for method, operands, _, positional, attributes in FAMILIES[family]:
        ids = [m.input(x) for x in operands]
        made.append(jax.tree.leaves(getattr(m.graphcore, method)(ids, *positional, **attributes)))
    outputs = jax.tree.leaves(made)
    floats = [y for y in outputs if m.builder.getTensorDtypeString(y) == "float32"]
    varying = {id: x for id, x in m.inputs.items() if x.dtype == np.float32}
    loss, weights = m.weighted_sum(floats)
    results = m.run([*outputs, *(GRADIENT + id for id in varying)], loss)

    def reference(varying):
        inputs = iter(jnp.asarray(varying.get(id, x)) for id, x in m.inputs.items())
        values = [f(*itertools.islice(inputs, len(xs))) for _, xs, f, _, _ in FAMILIES[family]]
        named = dict(zip(outputs, jax.tree.leaves(values), strict=True))
        return sum((named[y] * w).sum() for y, w in zip(floats, weights, strict=True)), named

    gradients, values = jax.jit(jax.grad(reference, has_aux=True))(varying)
    for id, expected in (values | {GRADIENT + id: g for id, g in gradients.items()}).items():
        assert_same(results[id], expected, id, tolerance=1e-4)


def test_detach_init_and_print(capfd):
    m = Model()
    x = m.input(np.float32([1, 2]))
    zeros = m.graphcore.init([2], popart.DataType.FLOAT, popart.InitType.Zero, "zeros")
    shown = m.graphcore.printtensor([x], title="seen", separator=",")
    y = m.onnx.add([m.onnx.mul([shown, m.graphcore.detach([x])]), zeros])
    results = m.run([y, GRADIENT + x], m.graphcore.identityloss([y], SUM))
    assert_same(results[y], np.float32([1, 4]))
    assert_same(results[GRADIENT + x], np.float32([1, 2]))
    jax.effects_barrier()
    assert {"seen: [1,2]", "seen_gradient: [1,2]"} <= set(capfd.readouterr().err.splitlines())


def test_abort_stops_a_run():
    m = Model()
    x = m.input(np.float32(0))
    m.graphcore.abort([x])
    session = m.session([m.onnx.exp([x])])
    assert run(session, m.inputs)["Exp:0"] == 1
    with pytest.raises(popart.poplar_runtime_error):
        run(session, {x: np.float32(1)})


def test_forward_ops_write_variables():
    m, ones = Model(), np.ones(4, np.float32)
    x, statistics = m.input(IMAGE), [m.weight(ones) for _ in range(4)]
    scale, copy = m.weight(ones), m.weight(ones)
    y = m.onnx.batchnormalization([x, scale, scale, *statistics[:2]], 5, momentum=0.5)[0]
    m.graphcore.batchnormalization([x, scale, scale, *statistics[2:]], 5, momentum=0.5)
    m.graphcore.copyvarupdate([copy, m.input(ones * 3)])
    session = m.session([y], m.graphcore.l1loss([y], 1))
    run(session, m.inputs)
    mean, variance = IMAGE.mean((0, 2, 3)), IMAGE.var((0, 2, 3))
    expected = [(1 + each) / 2 for each in (mean, variance, mean, variance * 18 / 17)]
    for found, wanted in zip(
        weights_of(session, *statistics, copy), [*expected, ones * 3], strict=True
    ):
        assert_same(found, wanted)


def test_dropouts_follow_the_seed():
    m = Model()
    x = m.input(np.ones((40, 50), np.float32))
    (y,), rows = m.onnx.dropout([x], 1, 0.2), m.graphcore.shapeddropout([x], [40, 1])
    assert all((value == 1).all() for value in m.run([y, rows]).values())
    session = m.session([y, rows, GRADIENT + x], m.graphcore.identityloss([y], SUM))
    session.setRandomSeed(3)
    first, seed, second = run(session, m.inputs), session.getRandomSeed(), run(session, m.inputs)
    assert set(first[y].flat) == {0, 1.25} and (first[y] == 0).mean() == pytest.approx(
        0.2, abs=0.04
    )
    assert set(first[rows].sum(1)) == {0, 100}
    assert_same(first[GRADIENT + x], first[y])
    assert (first[y] != second[y]).any()
    session.setRandomSeed(seed)
    assert_same(run(session, m.inputs)[y], second[y])


@pytest.mark.slow
def test_ctc():
    m, logits = Model(), normal(5, 2, 3)
    targets, steps, lengths = np.uint32([[1, 1], [2, 0]]), np.uint32([5, 4]), np.uint32([2, 1])
    x, ids = m.input(logits), [m.input(each) for each in (targets, steps, lengths)]
    scores = m.onnx.logsoftmax([x], 2)
    loss = m.graphcore.ctcloss([scores, *ids])
    best = m.graphcore.ctcbeamsearchdecoder([scores, ids[1]])
    results = m.run([loss, GRADIENT + x, *best], loss)

    def losses(logits, targets, lengths):
        pads = [
            1.0 * (np.arange(n) >= each[:, None])
            for n, each in ((5, steps), (targets.shape[1], lengths))
        ]
        return optax.ctc_loss(logits.swapaxes(0, 1), pads[0], targets.astype(int), pads[1])

    value, gradient = jax.jit(
        jax.value_and_grad(lambda x: (losses(x, targets, lengths) / lengths).mean())
    )(logits)
    assert_same(results[loss], value)
    assert_same(results[GRADIENT + x], gradient)
    totals, sizes, symbols = (results[id][:, 0] for id in best)
    assert_same(totals, -jax.jit(lambda: losses(logits, symbols, sizes))())


def test_multiconv_and_packed_data():
    m, kernel = Model(), normal(3, 4, 2, 2)
    x, w = m.input(IMAGE), m.input(kernel)
    convolved = m.graphcore.multiconv(
        [[x, w], [x, w, m.input(normal(3))]], strides=[[1, 1], [2, 2]]
    )
    callback = m.builder.createSubgraphBuilder()
    rows = callback.addUntypedInputTensor()
    callback.addOutputTensor(callback.aiOnnx.cumsum([rows, callback.aiOnnx.constant(np.array(1))]))
    layout = [m.input(np.uint32(each)) for each in ([0, 1], [1, 3])]
    packed = m.graphcore.packedDataBlock([m.input(X), *layout, *layout], [3], 4, 1, callback)
    results = m.run([*convolved, packed])
    plain = np.asarray(lax.conv(IMAGE, kernel, (1, 1), "VALID"))
    assert_same(results[convolved[0]], plain)
    assert_same(results[convolved[1]], plain[..., :1, :1] + normal(3)[:, None, None])
    assert_same(results[packed], np.concatenate([X[:1], X[1:].cumsum(0)]))


def test_collectives():
    m = Model()
    x = m.builder.addInputTensor("FLOAT", [6])
    pairs = popart.CommGroup(popart.CommGroupType.Orthogonal, 2)
    total = m.graphcore.replicatedallreduce([x])
    largest = m.graphcore.replicatedallreduce([x], popart.CollectiveOperator.Max, pairs)
    parts = m.graphcore.replicatedreducescatter([x])
    own = m.graphcore.replicatedreducescatter([x], popart.CollectiveOperator.Local, pairs)
    m.inputs[x] = X
    results = m.run(
        [total, largest, parts, own], ipus=4, enableReplicatedGraphs=True, replicatedGraphCount=4
    )
    assert_same(results[total], np.tile(X.sum(0), (4, 1)))
    assert_same(results[largest], np.tile(np.maximum(X[:2], X[2:]), (2, 1)))
    assert_same(results[parts], np.pad(X.sum(0), (0, 2)).reshape(4, 2))
    assert_same(results[own], np.concatenate([X[:2, :3], X[2:, 3:]]))


def test_a_scatter_of_a_corner_has_no_gradient():
    m = Model()
    ids = [m.input(X), m.input(np.int32([[1, 0]]))]
    y = m.graphcore.scatterreduce(ids, 2, 0, Scatter.Min, enable_index_broadcast=0)
    assert_same(m.run([y])[y], np.float32([[0, X[0, 1]], [X[0, 0], 0]]))
    with pytest.raises(popart.popart_exception, match="backward pass"):
        m.session([y], m.graphcore.identityloss([y]))


def test_strided_groups():
    m = Model()
    ones = m.weight(np.ones(4, np.float32))
    _, mean, _ = m.graphcore.groupnormalization([m.input(IMAGE), ones, ones], 2)
    found = m.run([mean], groupNormStridedChannelGrouping=True)[mean]
    assert_same(found, IMAGE.reshape(2, 2, 2, 9).mean((1, 3)).ravel())


def test_half_cross_entropy_of_a_confident_mistake_is_finite():
    m = Model()
    x = m.input(np.float16([[20, 0]]))
    loss = m.graphcore.nllloss([m.onnx.softmax([x]), m.input(np.int32([1]))])
    results = m.run([loss, GRADIENT + x], loss)
    assert_same(results[loss], np.float16(20))
    assert_same(results[GRADIENT + x], np.float16([[1, -1]]))


def test_load_reads_graphcore_nodes():
    m = Model()
    with m.builder.virtualGraph(0):
        y = m.onnx.neg([m.graphcore.scale([m.graphcore.gelu([m.input(X, "x")])], 2)])
    m.builder.addOutputTensor(y)
    assert_same(ipusim.load(m.builder.getModelProto()).run({"x": X})[y], -2 * jax.nn.gelu(X))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x, i: g.nllloss([x, x]), "integers"),
        (lambda g, x, i: g.nllloss([g.reshape(x, [6, 4]), i]), "must have the shape"),
        (lambda g, x, i: g.scatterreduce([x, i], 0, 0), "axis_size"),
        (lambda g, x, i: g.scatterreduce([x, i], 6, 2), "axis"),
        (lambda g, x, i: g.scatterreduce([x, i], 6, 0, enable_index_broadcast=2), "0 or 1"),
        (
            lambda g, x, i: g.scatterreduce([g.reshape(x, [2, 2, 6]), g.reshape(i, [2, 2])], 6, 1),
            "(?i)partial",
        ),
        (lambda g, x, i: g.bitwiseand([x, x]), "integers"),
        (lambda g, x, i: g.groupnormalization([x, x, x], 4)[0], "groups"),
    ],
)
def test_refusals(build, message):
    m = Model()
    y = build(m.graphcore, m.input(X), m.input(LABELS))
    with pytest.raises(popart.popart_exception, match=message):
        m.session([y])
