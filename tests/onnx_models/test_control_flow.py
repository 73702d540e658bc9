import numpy as np
import pytest

import ipusim
from tests.checks import normal
from tests.onnx_models.models import assert_matches_runtime, load, parse

X = normal(2, 3)


def kinds(loaded):
    return {op.kind for op in loaded.inspect().program.ops()}


def test_an_if_on_data_stays_a_branch_and_reads_outer_names():
    model = parse(
        """g (float[2,3] x) => (float[2,3] y) {
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = a () => (float[2,3] r) { r = Mul(x, w) },
                else_branch = b () => (float[2,3] r) { r = Neg(x) }>
        }""",
        zero=np.float32(0),
        w=normal(3),
    )
    assert "if" in kinds(assert_matches_runtime(model, {"x": X}, {"x": -X}))


RAGGED_IF = """g (float[N] x) => (float[M] y) {
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[M] r) { r = Concat <axis = 0> (x, x) },
        else_branch = b () => (float[M] r) { r = Neg(x) }>
}"""


def test_branches_of_different_shapes_compile_per_value_or_are_refused():
    model, x = parse(RAGGED_IF, zero=np.float32(0)), np.ones(3, np.float32)
    assert_matches_runtime(model, {"x": x}, {"x": -x})
    with pytest.raises(ipusim.Error, match=r"If node 'y'.*data-dependent shape"):
        load(model).run({"x": np.ones(1000, np.float32)})


def test_a_shape_may_come_out_of_a_branch():
    model = parse(
        """g (float[2,3] x, bool c) => (y) {
            shape = If(c) <then_branch = a () => (r) { r = Identity(tall) },
                           else_branch = b () => (r) { r = Shape(x) }>
            y = Reshape(x, shape)
        }""",
        tall=[6, 1],
    )
    assert_matches_runtime(model, *({"x": X, "c": np.array(c)} for c in (True, False)))


def test_a_counted_loop_stays_a_loop_and_stacks_its_rows():
    model = parse(
        """g (float[2,3] x, int64 n) => (float[2,3] y, int64[N] steps) {
            y, steps = Loop(n, yes, x) <body = b (int64 i, bool c, float[2,3] v)
                    => (bool d, float[2,3] u, int64 j) {
                d = Identity(c)
                u = Sin(v)
                j = Add(i, i)
            }>
        }""",
        yes=True,
    )
    loaded = assert_matches_runtime(model, *({"x": X, "n": np.array(n)} for n in (0, 50)))
    assert "loop" in kinds(loaded)


def test_a_while_loop_stops_on_its_condition():
    model = parse(
        """g (float x) => (float y) {
            y = Loop(most, yes, x) <body = b (int64 i, bool c, float v) => (bool d, float u) {
                u = Add(v, v)
                d = Less(u, bound)
            }>
        }""",
        most=2**63 - 1,
        yes=True,
        bound=np.float32(100),
    )
    assert_matches_runtime(model, *({"x": np.array(x, np.float32)} for x in (1, 70)))


def test_a_loop_whose_shapes_grow_is_unrolled():
    model = parse(
        """g (float[2,3] x) => (float[N,3] y, seq(float[M,3]) parts) {
            none = SequenceEmpty()
            y, parts = Loop(n, "", x, none) <body = b (int64 i, bool c, float[N,3] v,
                    seq(float[M,3]) s) => (bool d, float[K,3] u, seq(float[M,3]) t) {
                d = Identity(c)
                u = Concat <axis = 0> (v, x)
                t = SequenceInsert(s, v)
            }>
        }""",
        n=3,
    )
    assert "loop" not in kinds(assert_matches_runtime(model, {"x": X}))


def test_a_scan_follows_its_axes_and_directions():
    model = parse(
        """g (float[2] s, float[2,3] x) => (float[2] last, float[2,3] y) {
            last, y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[2] a, float[2] row) => (float[2] c, float[2] d) {
                    c = Sub(row, a)
                    d = Tanh(c)
                }>
        }"""
    )
    assert_matches_runtime(model, {"s": normal(2), "x": X})


def test_functions_take_attributes_and_call_each_other():
    model = parse(
        """g (float[2,3] x) => (float[2,3] y) {
            a = local.Outer <slope = 0.3> (x)
            y = local.Outer(a)
        }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope: float = 2.0> (p) => (q) { q = local.Inner <k: float = @slope> (p) }
        <domain: "local", opset_import: ["": 18]>
        Inner <k> (p) => (q) { q = LeakyRelu <alpha: float = @k> (p) }"""
    )
    np.testing.assert_allclose(load(model).run({"x": X})["y"], np.where(X < 0, 0.6 * X, X), 1e-6)


def test_sequences_and_optionals_cross_the_boundary():
    model = parse(
        """g (seq(float[N]) s, optional(float[2]) o) => (seq(float[N]) t, bool has, float[M] all) {
            t = SequenceErase(s, first)
            has = OptionalHasElement(o)
            all = ConcatFromSequence <axis = 0> (s)
        }""",
        first=0,
    )
    parts = [normal(2), normal(3), normal(1)]
    loaded = assert_matches_runtime(model, {"s": parts, "o": normal(2)})
    assert not loaded.run({"s": parts})["has"]


SQUARING = """body = b (int64 i, bool c, int64[1] a) => (bool d, int64[1] e)
    {{ d = {} e = Mul(a, a) }}"""
SCANNING = "num_scan_inputs = 1, body = b (int64 a) => (int64 e) { e = Mul(a, a) }"
BRANCHES = """then_branch = a () => (int64[1] p) {{ p = {} }},
    else_branch = b () => (int64[1] q) {{ q = Mul(w, w) }}"""


@pytest.mark.parametrize(
    "body",
    [
        f"y = Loop <{SQUARING.format('Identity(c)')}> (n, t, x)",
        f"y = Loop <{SQUARING.format('Greater(n, i)')}> (n, t, x)",
        f"y = Scan <{SCANNING}> (x)",
        f"c = Greater(x, n) y = If <{BRANCHES.format('Mul(x, x)')}> (c)",
        f"c = Greater(x, n) h = If <{BRANCHES.format('Neg(x)')}> (c) y = Mul(h, h)",
    ],
    ids=["counted", "while", "scan", "branch", "after a branch"],
)
def test_64_bit_results_are_checked_through_control_flow(body):
    text = f"g (int64[1] x, int64[1] w) => (int64[1] y) {{ {body} }}"
    model = parse(text, n=np.int64(2), t=True)
    unused = np.array([10**6])  # overflows only in the branch that is not taken
    loaded = assert_matches_runtime(model, {"x": np.array([7]), "w": unused})
    with pytest.raises(ipusim.Error, match=r"Mul node .* does not survive narrowing"):
        loaded.run({"x": np.array([10**6]), "w": unused})


def test_an_index_is_checked_in_every_iteration():
    model = parse(
        """g (int64[3] x) => (float[3,3] y) { y = Scan <num_scan_inputs = 1,
        body = b (int64 i) => (float[3] row) { row = Gather(table, i) }> (x) }""",
        table=X,
    )
    loaded = assert_matches_runtime(model, {"x": np.array([0, -1, 1])})
    with pytest.raises(ipusim.Error, match="Gather node 'row': an index is out of range"):
        loaded.run({"x": np.array([0, 2, 1])})
