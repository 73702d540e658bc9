"""Operators whose output size depends on the data, and what follows them, against ONNX Runtime."""

import jax
import numpy as np
import pytest

import ipusim
from tests.checks import normal
from tests.onnx_models.models import Call, assert_matches_runtime, load, model_of, parse

NUMBERS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "five": [5],
    "back": [-1],
    "far": [2**63 - 1],
    "before": [-(2**63)],
    "first": 0,
    "unit": 1,
    "limit": np.float32(2),
}
# Too large for the model to be compiled for each value, so every answer comes from the padding.
X = normal(300, 3)
SOME, FEW, ALL, NONE = ({"x": x} for x in (X, X - 0.45, np.abs(X) + 3, -np.abs(X)))

SELECTED = """
    column = Gather <axis = 1> (x, first)  mask = Greater(column, limit)
    [finder] found = NonZero(mask)  pairs = Transpose(found)  ids = Squeeze(found, zero)
    rows = GatherND(x, pairs)  values = Gather(column, ids)
    shape = Shape(rows)  n = Gather(shape, zero)
"""


def following(*lines, **weights):
    """A model with an output for each line, whose last node writes `#`."""
    names = [f"y{number}" for number in range(len(lines))]
    body = "\n".join(line.replace("#", name) for line, name in zip(lines, names, strict=True))
    text = f"g (float[300,3] x) => ({', '.join(names)}) {{ {SELECTED} {body} }}"
    return parse(text, **NUMBERS, **weights)


def assert_follows(*lines, feeds=(SOME, FEW, ALL, NONE), **weights):
    loaded = assert_matches_runtime(following(*lines, **weights), *feeds, tolerance=1e-4)
    assert loaded.inspect(SOME) is loaded.inspect(ALL)
    return loaded


def test_the_operators_themselves():
    loaded = assert_follows(
        "#a = Greater(x, limit)  # = NonZero(#a)",
        "# = Compress <axis = 0> (x, mask)",
        "# = Compress(x, mask)",
        "#a = Cast <to = 7> (x)  #, #b, #c, #d = Unique(#a)",
        "#a = Round(x)  #e, #b, #c, #d = Unique <axis = 0, sorted = 0> (#a)"
        "# = Concat <axis = 0> (#b, #c, #d)",
        "#a = Greater(values, limit)  # = Compress <axis = 0> (rows, #a)",
        "#a = Relu(rows)  # = NonZero(#a)",
    )
    assert loaded.report().fits


def test_padding_is_followed_through_arithmetic():
    assert_follows(
        "#a = Unsqueeze(values, one)  #b = Mul(rows, #a)  # = Sigmoid(#b)",
        "#a = Unsqueeze(values, one)  # = Sub(#a, values)",
        "#a = Add(ids, one)  #b = Cast <to = 7> (values)  # = Div(#a, #b)",
        "# = MatMul(rows, w)",
        "#a = Slice(rows, zero, two, one)  # = Gemm <transB = 1> (#a, w)",
        "#a = Unsqueeze(rows, one)  #b = Conv(#a, kernel)  "
        "#c = AveragePool <kernel_shape = [1]> (#b)  # = GlobalMaxPool(#c)",
        "#a = Less(rows, limit)  #b = Clip(rows, limit)  # = Where(#a, #b, gain)",
        "# = Softmax <axis = 0> (rows)",
        "# = LayerNormalization(rows, gain)",
        "#a = Concat <axis = 1> (rows, rows)  #b = Slice(#a, one, five, one)  #c = Sub(ids, ids)"
        "# = RoiAlign <sampling_ratio = 1> (image, #b, #c)",
        "# = CumSum <reverse = 1> (values, first)",
        "# = ReduceSum(rows, zero)",
        "# = ReduceMean(rows)",
        "# = ReduceMin(values)",
        "# = ReduceMax <keepdims = 0> (rows, one)",
        "#a = Cast <to = 1> (n)  # = Div(values, #a)",
        w=normal(3, 2),
        gain=normal(3),
        kernel=normal(2, 1, 2),
        image=normal(1, 2, 4, 4),
    )


def test_padding_is_followed_through_rearrangements():
    assert_follows(
        "# = Slice(rows, one, five)",
        "# = Slice(rows, back, before, zero, back)",
        "# = Slice(rows, zero, back, zero, two)",
        "# = Slice(rows, one, far, one)",
        "#a = Unsqueeze(values, one)  # = Concat <axis = 1> (rows, #a)",
        "# = Concat <axis = 0> (rows, x, rows)",
        "#a, #, #b = Split <axis = 1, num_outputs = 3> (rows)",
        "# = Reshape(rows, back)",
        "#a = Concat <axis = 0> (one, two)  # = Tile(rows, #a)",
        "#a = Transpose(rows)  # = Flatten <axis = 0> (#a)",
        "# = ScatterND(x, pairs, rows)",
        '#a = Mod(ids, five)  # = ScatterElements <reduction = "add"> (column, #a, values)',
        "#a = Sub(zero, ids)  # = GatherElements(column, #a)",
    )


def test_padding_is_followed_through_shapes():
    assert_follows(
        "# = Identity(shape)",
        "# = Size(rows)",
        "#a = ConstantOfShape(n)  # = Add(#a, values)",
        "#a = Squeeze(n)  #b = Range(first, #a, unit)  # = Gather(rows, #b)",
        "#a = Equal(shape, back)  #b = Where(#a, one, shape)  #c = Expand(limit, #b)"
        "# = ScatterND(x, pairs, #c)",
        "#a = Cast <to = 7> (mask)  #b = ReduceSum(#a)  # = Expand(values, #b)",
        "#a = Slice(column, zero, n)  # = ScatterND(column, pairs, #a)",
        "#a = Min(n, five)  #b, # = TopK(values, #a)",
        "#a = Slice(values, zero, five)  #b = Shape(#a)  #c = Sub(five, #b)"
        "#d = Concat <axis = 0> (zero, #c)  #e = Pad(#a, #d, limit)  # = Add(#e, w)",
        "#a = Equal(n, zero)  # = If(#a) <then_branch = t () => (#t) { #t = Identity(back) },"
        "else_branch = e () => (#e) { #f = Gather(ids, back)  #e = Sub(#f, ids) }>",
        w=normal(5),
    )


def test_what_needs_a_selected_element():
    loaded = assert_follows(
        "# = Gather(rows, back)",
        "# = ArgMin(values)",
        "#a = Concat <axis = 0> (n, one, back)  # = Reshape(rows, #a)",
        "# = Squeeze(found)",
        feeds=(SOME, ALL),
    )
    with pytest.raises(
        ipusim.Error, match=r"Gather node 'y0'.*out of range.*NonZero node 'finder'"
    ):
        loaded.run(NONE)


def test_selections_of_different_lengths_are_not_added():
    loaded = load(following("#a = Less(column, limit)  #b = Compress(x, #a)  # = Add(#b, values)"))
    with pytest.raises(ipusim.Error, match=r"Add node 'y0': the shapes of its inputs differ"):
        loaded.run(SOME)


@pytest.mark.parametrize(
    ("line", "op_type"),
    [
        ("# = Tile(values, two)", "Tile"),
        ("# = LpNormalization <axis = 0> (rows)", "LpNormalization"),
        ("#a = Transpose(rows)  # = MatMul(#a, rows)", "MatMul"),
        ("# = Tile(column, n)", "Tile"),
        ("#a = Abs(n)  # = ConstantOfShape(#a)", "ConstantOfShape"),
        ("# = SequenceConstruct(rows)", "SequenceConstruct"),
        ('# = Loop(five, "") <body = b (i, c) => (c, u) { u = Neg(values) }>', "Loop"),
    ],
)
def test_a_node_that_padding_would_corrupt_is_refused(line, op_type):
    with pytest.raises(ipusim.Error, match=f"{op_type} node 'y0'.*NonZero node 'finder'"):
        load(following(line)).run(SOME)


def test_such_a_node_runs_if_a_small_input_decides_the_size():
    model = parse("g (float[4] x) => (y) { i = NonZero(x)  y = Tile(i, twice) }", twice=[2, 2])
    assert_matches_runtime(model, {"x": np.float32([1, 0, 2, 0])}, {"x": np.float32([0, 0, 0, 5])})


def test_selections_from_constants_have_static_shapes():
    model = parse(
        """g (float[300,3] x) => (y, z, wide) {
            mask = Greater(w, limit)  found = NonZero(mask)  tiled = Tile(found, twice)
            y = Gather(x, tiled)  kept = Compress <axis = 0> (x, mask)  z = Tile(kept, twice)
            wide = Unique(huge) }""",
        w=normal(200),
        limit=np.float32(1),
        twice=[2, 2],
        huge=[2**40, 5, 2**40],
    )
    assert_matches_runtime(model, SOME)


def test_scalars_and_empty_inputs():
    empty = np.zeros((0, 2), np.float32)
    calls = [
        Call("NonZero", np.array(2, np.float32)),
        Call("NonZero", empty),
        Call("Compress", empty, np.zeros(0, bool), axis=0),
        Call("Compress", X[:2], np.ones(4, bool), axis=1),
        Call("Unique", empty[:, 0], outputs=4),
        Call("NonMaxSuppression", normal(1, 2, 4), normal(1, 1, 2)),
    ]
    assert_matches_runtime(*model_of(calls, 18))


def detections(seed, batch=2, classes=3, count=100):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, 50, (batch, classes, count)) / 50  # with ties
    return {"boxes": rng.random((batch, count, 4), "f"), "scores": np.float32(scores) / (1 + seed)}


@pytest.mark.parametrize(
    ("call", "most"),
    [
        ("(boxes, scores, most, overlap, least)", 2**63 - 1),
        ("<center_point_box = 1> (boxes, scores, most, overlap)", 7),
    ],
)
def test_a_detector(call, most):
    model = parse(
        f"""g (float[2,100,4] boxes, float[2,3,100] scores) => (kept, y) {{
            kept = NonMaxSuppression {call}
            sample = Gather <axis = 1> (kept, zero)  box = Gather <axis = 1> (kept, two)
            pairs = Concat <axis = 1> (sample, box)  corners = GatherND(boxes, pairs)
            chosen = GatherND(scores, kept)  column = Unsqueeze(chosen, one)
            labels = Cast <to = 1> (kept)  y = Concat <axis = 1> (labels, corners, column) }}""",
        most=[most],
        overlap=np.float32([0.3]),
        least=np.float32([0.4]),
        **NUMBERS,
    )
    assert assert_matches_runtime(model, *map(detections, range(3))).report().cycles > 0


def test_a_detector_that_drops_weak_boxes_first():
    model = parse(
        """g (float[1,400,4] boxes, float[1,1,400] scores) => (y) {
            flat = Reshape(scores, back)  strong = Greater(flat, least)  found = NonZero(strong)
            ids = Squeeze(found, zero)
            b = Gather <axis = 1> (boxes, ids)  s = Gather <axis = 2> (scores, ids)
            kept = NonMaxSuppression(b, s, far, least)  box = Slice(kept, two, far, one)
            order = Squeeze(box, one)  y = Gather <axis = 1> (b, order) }""",
        least=np.float32([0.4]),
        **NUMBERS,
    )
    assert_matches_runtime(model, *(detections(seed, 1, 1, 400) for seed in range(3)))


def test_only_a_run_of_the_whole_batch_gives_a_padded_output():
    model = following("# = Identity(rows)")
    with pytest.raises(ipusim.Error, match=r"'y0'.*'finder'.*cannot be joined"):
        load(model, options={"replicas": 2}).run(SOME)
    with pytest.raises(ipusim.Error, match=r"NonZero node 'finder'.*only `run`"):
        jax.jit(lambda inputs: load(model).apply({}, inputs))(SOME)


def test_padding_comes_after_masked_values_and_nan():
    lines = (
        "#a = Mul(values, nothing)  #b = Add(#a, lowest)  # = Softmax(#b)",
        "#a = Mul(values, nan)  #b, # = TopK <largest = 0> (#a, n)",
        "#a = Mul(values, nan)  #b = Neg(#a)  #c, # = TopK(#b, n)",
    )
    given = {"nothing": 0, "lowest": np.finfo(np.float32).min, "nan": np.nan}
    model = following(*lines, **{name: np.float32(x) for name, x in given.items()})
    shares, *orders = load(model).run(SOME).values()
    count = np.sum(X[:, 0] > 2)
    np.testing.assert_allclose(shares, np.full(count, 1 / count), rtol=1e-6)
    assert [sorted(order) for order in orders] == [list(range(count))] * 2
