"""What an IPU cannot run, malformed graphs, and the limits."""

import numpy as np
import onnx
import pytest

import ipusim
from tests.onnx_models.models import load, parse

X = {"x": np.ones(2, np.float32)}


def test_unsupported_operators_are_listed_at_once_with_their_nodes():
    model = parse(
        """g (float[2] x, bool c) => (a, b, d) {
            [finder] a = ImageDecoder(x)
            b = local.Mystery(x)
            d = If(c) <then_branch = t () => (r) { [inner] r = local.Riddle(x) },
                       else_branch = e () => (r) { r = StringNormalizer(x) }>
        }""",
        20,
    )
    with pytest.raises(ipusim.Error) as raised:
        load(model)
    for line in (
        "ImageDecoder (node 'finder'): its output has a data-dependent shape",
        "local.Riddle (node 'inner')",
        "local.Mystery (node 'b')",
        "StringNormalizer (node 'r'): it works on strings",
    ):
        assert line in str(raised.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(z)", "reads 'z', which nothing produces"),
        ("y = Relu(z) z = Relu(y)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "already has a value"),
        ("z = Relu(x)", "nothing produces the output 'y'"),
        ("y = Add(x)", "has 1 inputs and takes at least 2"),
        ("y = Softmax <axes = 0> (x)", "Did you mean 'axis'"),
        ("y = Softmax <axis = 0.5> (x)", "must be of type INT"),
        ("y = Softmax <axis = 3> (x)", "Softmax node 'y': axis 3 is out of range"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("s = Shape(x) y = Add(x, s)", "must have one type"),
        ("y = Reshape(x, huge)", r"Reshape node 'y' cannot run on float32\[2\]"),
        ("y = Cast <to = 8> (x)", "Cast node 'y': an IPU has no string type"),
        ("y = Shape(x)", r"declares the output y: float32"),
        ("c = ConstantOfShape(huge) y = Sin(c)", "past the limit of .* for one tensor in a run"),
        (
            "c = ConstantOfShape(huge) m = ReduceMax(c) s = Cast <to = 7> (m) y = Expand(x, s)",
            "past the limit of .* that constant folding may allocate",
        ),
        (
            'y = Loop("", yes, x) <body = b (i, c, v) => (c, u) { u = Neg(v) }>',
            "would never end",
        ),
        (
            'y = Loop(many, "", x) <body = b (i, c, v) => (c, u) { u = Concat <axis = 0> (v, x) }>',
            "limit of 10,000 iterations",
        ),
    ],
)
def test_a_broken_graph_gets_its_cause(body, message):
    text = f"g (float[2] x) => (float[N] y) {{ {body} }}"
    model = parse(text, huge=[10**6, 10**6], many=10**6, yes=True)
    with pytest.raises(ipusim.Error, match=f"(?i){message}"):
        load(model).run(X)


def test_string_inputs_and_unknown_opsets_are_refused():
    with pytest.raises(ipusim.Error, match=r"Input 'x'.*no string type"):
        load(parse("g (string[2] x) => (y) { y = Identity(x) }"))
    with pytest.raises(ipusim.Error, match="opset 999"):
        load(parse("g (float[2] x) => (y) { y = Identity(x) }", 999))


def nested_ifs(depth):
    model = parse("g (float[2] x, bool c) => (y) { }")
    graph, name = model.graph, "y"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[name])
        name = f"y{level}"
        branches = [
            node.attribute.add(name=branch, type=onnx.AttributeProto.GRAPH).g
            for branch in ("then_branch", "else_branch")
        ]
        for graph in reversed(branches):
            graph.output.add(name=name)
        branches[1].node.add(op_type="Identity", input=["x"], output=[name])
    graph.node.add(op_type="Neg", input=["x"], output=[name])
    return model


def test_subgraphs_nest_up_to_the_limit():
    assert load(nested_ifs(24)).run({**X, "c": True})["y"].tolist() == [-1, -1]
    for source in (nested_ifs(25), nested_ifs(2000), nested_ifs(60).SerializeToString()):
        with pytest.raises(ipusim.Error, match="limit of 24 levels"):
            load(source)


def calling(callee_of):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = "".join(f"{header} F{n} (p) => (q) {{ {callee_of(n)} }}" for n in range(22))
    return parse("g (float[2] x) => (y) { y = local.F21(x) }" + functions)


def test_functions_may_neither_recurse_nor_multiply_without_bound():
    with pytest.raises(ipusim.Error, match="recursive"):
        load(calling(lambda n: f"q = local.F{n}(p)"))
    with pytest.raises(ipusim.Error, match="limit of 1,000,000 nodes"):
        load(
            calling(lambda n: f"r = local.F{n - 1}(p) q = local.F{n - 1}(r)" if n else "q = Neg(p)")
        )
