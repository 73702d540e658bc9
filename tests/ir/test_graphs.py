"""The builder, the verifier, the scheduler and the printer."""

import numpy as np
import pytest

import ipusim
from ipusim.ir import Builder, Tensor, schedule, verify
from tests.checks import normal
from tests.ir.liveness import peak_live_bytes


def unary(kind, shape=(3,)):
    body = Builder(kind)
    body.output(body.op(kind, body.input(shape)))
    return body


def chain():
    b = Builder()
    first = b.op("exp", b.stream("x", (3,)), name="first")
    second = b.op("neg", first, name="second")
    b.output(second)
    return b, first, second


def test_calls_loops_branches_and_variables():
    step = Builder("step")
    total, row = step.input((3,)), step.input((3,))
    step.output(step.add(total, *step.call(unary("tanh"), row)))
    step.output(total)
    b = Builder()
    w, x = b.variable("w", np.ones(3)), b.stream("x", (2, 3))
    final, before = b.loop(step, 2, carried=[w], sliced=[x])
    b.update(w, final)
    b.output(before, "before")
    b.output(*b.cond(b.stream("flag", (), bool), unary("neg"), unary("exp"), final), "chosen")
    program, rows = ipusim.compile(b), normal(2, 3)
    sums = 1 + np.tanh(rows).cumsum(0)
    results = program.run({"x": rows, "flag": True})
    np.testing.assert_allclose(results["before"], [np.ones(3), sums[0]], 1e-5)
    np.testing.assert_allclose(results["chosen"], -sums[1], 1e-5)
    np.testing.assert_allclose(program.read("w"), sums[1], 1e-5)
    program.write("w", np.ones(3))
    chosen = program.run({"x": rows, "flag": False})["chosen"]
    np.testing.assert_allclose(chosen, np.exp(sums[1]), 1e-5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'x' is missing"),
        ({"xx": 0}, "mean 'x'"),
        ({"x": np.ones(4)}, r"\(3,\), not \(4,\)"),
        ({"x": list("abc")}, "takes float32"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.compile(chain()[0]).run(inputs)


def test_a_malformed_op_names_its_line():
    b = Builder()
    with pytest.raises(ipusim.GraphError, match=r"matmul\(float32\[2,3\].*test_graphs.py:\d+"):
        b.matmul(b.stream("x", (2, 3)), b.stream("y", (4, 5)))
    with pytest.raises(ipusim.GraphError, match="Did you mean 'tanh'"):
        b.op("tanhh", 1.0)


def stranger(graph):
    graph.ops[1].inputs = [Tensor((3,), np.dtype("float32"))]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (stranger, "does not define"),
        (lambda graph: setattr(graph.ops[1].output, "name", "first"), "named 'first'"),
        (lambda graph: setattr(graph.ops[1].output, "shape", (4,)), r"gives float32\[3\]"),
        (lambda graph: graph.ops.reverse(), "comes before"),
        (lambda graph: graph.ops.append(graph.ops[0]), "defined twice"),
        (lambda graph: setattr(graph.ops[0], "inputs", graph.outputs), "cycle"),
        (lambda graph: graph.updates.update({graph.inputs[0]: graph.outputs[0]}), "no variable"),
    ],
)
def test_the_verifier(spoil, message):
    program = chain()[0].program()
    spoil(program.main)
    with pytest.raises(ipusim.GraphError, match=message):
        verify(program)


def test_a_cycle_of_constraints_is_shown():
    b, first, second = chain()
    b.order(second, first)
    with pytest.raises(
        ipusim.GraphError, match=r"(?s)cycle.*exp at.*runs before neg at.*before exp"
    ):
        ipusim.compile(b)


def test_constraints_and_priorities_bind_the_scheduler():
    b = Builder()
    x = b.stream("x", (3,))
    results = [b.op("exp", x), b.op("identity", x), b.op("sin", x)]
    with b.settings(priority=1):
        results.append(b.op("cos", x))
    b.order(results[2], results[1])
    b.order(results[1], results[0])  # this one must outlive the identity
    for y in results:
        b.output(y)
    assert [op.kind for op in ipusim.compile(b).inspect().program.ops()] == ["cos", "sin", "exp"]


def test_the_scheduler_keeps_few_large_tensors_live():
    b = Builder()
    x = b.stream("x", (1000,))
    large = [b.mul(x, float(n)) for n in range(8)]
    for y in [b.op("exp", y) for y in large]:
        b.output(b.reduce(y))
    first, second = b.program(), b.program()
    assert peak_live_bytes(first.main) > 8 * 4000
    schedule(first.main)
    schedule(second.main)
    assert peak_live_bytes(first.main) < 2.1 * 4000
    assert str(first) == str(second)


def test_the_printer():
    b, _, second = chain()
    with b.settings(ipu=1):
        b.output(b.add(second, 2))
    lines = [line.split("  # ")[0] for line in str(b.program()).splitlines()]
    assert lines == [
        "graph @main {",
        "  stream %x: float32[3]",
        "  %first: float32[3] = exp(%x)",
        "  %second: float32[3] = neg(%first)",
        "  %0: float32[3] = add(%second, 2.0) [ipu=1]",
        "  return %second, %0",
        "}",
    ]


def test_no_pass_recurses_on_depth():
    b = Builder()
    y = x = b.stream("x", (2,))
    for _ in range(2500):
        y = b.op("sin", y)
    b.output(*b.gradients(b.reduce(y), [x]))
    program = ipusim.compile(b, options=ipusim.Options(outline=False)).inspect().program
    assert sum(op.kind == "cos" for op in program.ops()) == 2500
