"""In-place ops and their order; calls, loops and conditionals; and their gradients."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ipusim import popart, popxl
from ipusim.popxl import ops, transforms
from ipusim.popxl.transforms.autodiff import ExpectedConnectionType
from tests.checks import normal
from tests.popxl.running import assert_same, evaluate, gradients, session, stored

SCALAR = popxl.TensorSpec((), popxl.float32)


def graph_of(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def test_views_write_through_and_see_writes():
    def build():
        a, b = popxl.variable(np.zeros((2, 3))), popxl.variable(np.zeros((1, 3)))
        copy, column = a.T, ops.slice_(a.T_, 2)
        both = ops.concat_([a, b]).detach_().flatten_()
        ops.add_(ops.slice_(both, step=-2), popxl.constant([1.0, 2, 3, 4, 5]))
        a += 10
        return a, b, column, copy

    a, b, column, copy = evaluate(build)
    assert_same(a, [[15.0, 10, 14], [10, 13, 10]])
    assert_same(b, [[2.0, 0, 1]])
    assert_same(column, [[14.0, 10]])
    assert not copy.any()


def write_then_read(outer, first, second):
    def block(mode):
        return contextlib.nullcontext() if mode is None else popxl.in_sequence(mode)

    ir = popxl.Ir()
    with ir.main_graph, block(outer):
        w = popxl.variable(1.0)
        with block(first):
            w += 1
        with block(second):
            return ir, stored(w)


@pytest.mark.parametrize("modes", [(True, None, None), (True, False, False), (True, True, False)])
def test_a_sequence_orders_the_blocks_inside_it(modes):
    ir, stream = write_then_read(*modes)
    with session(ir) as running:
        assert [running.run()[stream] for _ in range(2)] == [2, 3]


@pytest.mark.parametrize("modes", [(None,) * 3, (False, None, None), (True, None, "pass")])
def test_an_unordered_write_is_refused(modes):
    ir, _ = write_then_read(*modes)
    with pytest.raises(
        popart.popart_exception, match=r"ambiguity.*AddLhsInplace at .*test_control"
    ):
        session(ir)
    ir._pb_ir.getSessionOptions().enableInplaceAmbiguityChecking = False
    assert session(ir).ir is ir


def test_a_call_copies_back_only_what_is_by_reference():
    def bump(x: popxl.TensorByRef, y):
        x += 1
        y += 1
        return x + y

    def build():
        a, b, c = (popxl.variable(value) for value in (1.0, 10.0, 100.0))
        graph = graph_of(bump, a, b)
        (first,) = ops.call(graph, [a, b])
        site = ops.call_with_info(graph, 5, inputs_dict={graph.inputs[1]: c})
        site.set_parent_input_modified(c)
        return a, b, c, first, site.parent_output(0)

    assert evaluate(build) == (2, 10, 101, 13, 107)


def test_a_loop_feeds_outputs_back_and_carries_writes():
    def step(x, count, total: popxl.TensorByRef, factor):
        count += 1
        total += count
        return x * factor + count

    def build():
        operands = [popxl.variable(value) for value in (1.0, 0.0, 0.0, 2.0)]
        graph = graph_of(step, *operands)
        return *ops.repeat(graph, 3, operands), *ops.repeat(graph, 0, operands), *operands

    assert evaluate(build) == (19, 1, 1, 0, 6, 2)


def test_a_conditional_gives_each_branch_its_own_inputs():
    def build():
        x = popxl.variable(3.0)
        then, otherwise = graph_of(lambda a: a * 2, x), graph_of(lambda a, b: a - b, x, x)
        named = {otherwise.inputs[1]: 1}
        return [
            ops.conditional(popxl.variable(flag), then, otherwise, [x], [x], None, named)[0]
            for flag in (True, False)
        ]

    assert evaluate(build) == [6, 2]


def test_call_sites_relate_the_two_graphs(main):
    x, y = popxl.variable(1.0), popxl.variable(2.0)
    graph, other = graph_of(ops.add, x, y), graph_of(ops.negate, x)
    site = ops.call_with_info(graph, x, y)
    assert (site.called_graph, site.inputs, site.parent_input(1)) == (graph, (x, y), y)
    assert [site.graph_to_parent(t) for t in graph.inputs + graph.outputs] == [x, y, *site.outputs]
    assert site.parent_to_graph(y) is graph.inputs[1]
    assert site.graph_to_parent_input_index(1) == site.parent_to_graph_output_index(1) == 1
    assert ops.call_with_info(graph, x, check_inputs=False).inputs == (x,)

    loop = ops.repeat_with_info(graph, 2, x, y)
    wrapper = loop.called_graph
    assert (len(wrapper.inputs), wrapper.called_graphs, loop.inputs) == (4, (graph,), (x, y))
    assert loop.graph_to_parent(wrapper.inputs[3]) is y
    assert loop.graph_to_parent(wrapper.outputs[-1]) is loop.parent_output(0)

    choice = ops.conditional_with_info(popxl.constant(True), graph, other, [x, y], [y])
    assert choice.called_graph == (graph, other) and choice.graph_to_parent(other.inputs[0]) is y
    assert choice.graph_to_parent_input_index(0, then_branch=False) == 3
    assert [choice.parent_to_graph_input_index(n) for n in (1, 2, 3)] == [0, 1, 0]
    assert [choice.is_parent_index_in_then_branch(n) for n in (2, 3)] == [True, False]

    def by_reference(a: popxl.TensorByRef):
        return a

    true = popxl.constant(True)
    for kind, mistake in [
        (ValueError, lambda: ops.call(graph, x)),
        (ValueError, lambda: ops.call(graph, x, y, y)),
        (ValueError, lambda: ops.call(graph, x, y, inputs_dict={graph.inputs[0]: x})),
        (ValueError, lambda: ops.call(graph, x, inputs_dict={other.inputs[0]: x})),
        (ValueError, lambda: ops.call(graph, x, other.inputs[0])),
        (ValueError, lambda: site.graph_to_parent(x)),
        (ValueError, lambda: site.parent_to_graph(true)),
        (ValueError, lambda: ops.repeat(graph, -1, x, y)),
        (ValueError, lambda: ops.repeat(graph_of(lambda a: (a, a), x), 1, x)),
        (ValueError, lambda: ops.conditional(true, other, graph_of(lambda: None), [x])),
        (
            NotImplementedError,
            lambda: ops.conditional(true, other, graph_of(by_reference, x), x, x),
        ),
        (IndexError, lambda: choice.parent_to_graph_input_index(0)),
        (IndexError, lambda: choice.graph_to_parent_input_index(1, False)),
        (IndexError, lambda: choice.graph_to_parent_output_index(1)),
    ]:
        with pytest.raises(kind):
            mistake()


def test_autodiff_extends_the_forward_graph_and_its_calls(main):
    x, w = popxl.variable(normal(2, 3)), popxl.variable(normal(3, 3))
    graph = graph_of(lambda x, w: ops.sin(x @ w) * 2, x, w)
    early = ops.call_with_info(graph, x, w)
    info = transforms.autodiff(graph, grads_required=graph.inputs[::-1])
    y, product = graph.outputs
    assert len(early.outputs) == len(ops.call(graph, x, w)) == 2
    assert (info.forward_graph, info.outputs) == (graph, graph.inputs[::-1])
    assert info.inputs[0] is y and set(info.inputs[1:]) == {product, *graph.inputs}
    kinds = [each.connection_type for each in info.expected_inputs]
    assert kinds == [ExpectedConnectionType.FwdGrad, *[ExpectedConnectionType.Fwd] * 3]
    assert not any(op.opType() == "MatMul" for op in info.graph._pb_graph.getOps())
    back = ops.call_with_info(info.graph, x, inputs_dict=info.inputs_dict(early))
    dw, dx = back.outputs
    assert info.fwd_graph_ins_to_grad_parent_outs(back) == {
        graph.inputs[0]: dx,
        graph.inputs[1]: dw,
    }
    assert info.fwd_parent_ins_to_grad_parent_outs(early, back) == {x: dx, w: dw}
    assert transforms.decompose_sum(info.graph) is info.graph
    with pytest.raises(TypeError):
        info.inputs_dict(back)


@pytest.mark.parametrize("flag", [True, False])
def test_gradients_pass_through_calls_and_conditionals(flag):
    data = normal(3), normal(3, seed=1)

    def model(x, w, flag):
        layer, other = graph_of(lambda x, w: ops.tanh(x * w) * w, x, w), graph_of(ops.exp, x)
        (hidden,) = ops.call(layer, ops.call(layer, x, w), w)
        return ops.conditional(flag, graph_of(ops.mul, x, x), other, [hidden, x], [hidden])[0] + x

    def reference(x, w):
        hidden = jnp.tanh(jnp.tanh(x * w) * w * w) * w
        return ((hidden * x if flag else jnp.exp(hidden)) + x).sum()

    _, found = evaluate(lambda: gradients(model, [*map(popxl.variable, (*data, flag))], 1, [0, 1]))
    for ours, expected in zip(found, jax.jit(jax.grad(reference, (0, 1)))(*data), strict=True):
        assert_same(ours, expected)


def test_integers_and_gradient_graphs_have_gradients():
    def slope(x):
        return gradients(lambda x: x * x * x, [x], 1)[1][0]

    def build():
        integers = gradients(ops.mul, [popxl.variable(3), popxl.variable(4)], 2)[1]
        return *integers, *gradients(slope, [popxl.variable(2.0)], 1)[1]

    assert evaluate(build) == (8, 6, 12)


def test_a_callee_s_gradient_graph_can_be_replaced():
    def build():
        inner = graph_of(lambda x: x + 1, SCALAR)
        outer = graph_of(lambda x: ops.call(inner, x * 3)[0], SCALAR)
        infos = transforms.autodiff(outer, return_all_grad_graphs=True)
        assert infos.keys() == {inner, outer}
        infos[inner].graph = graph_of(lambda dy: dy * 10, SCALAR)
        replaced = transforms.autodiff(outer, called_graphs_grad_info=infos)
        return [ops.call(info.graph, 1)[0] for info in (infos[outer], replaced)]

    assert evaluate(build) == [3, 30]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ops.relu_, "writes in place"),
        (ops.detach, "no provided output"),
        (lambda x: ops.cast(ops.greater(x, x), x.dtype), "no provided output"),
        (lambda x: ops.repeat(graph_of(ops.exp, x), 2, x), "Loop at .* has no gradient"),
        (ops.collectives.replicated_all_reduce, "has no gradient"),
        (ops.collectives.replicated_reduce_scatter, "has no gradient"),
    ],
)
def test_what_has_no_gradient_says_so(main, function, message):
    with pytest.raises(popart.popart_exception, match=message):
        transforms.autodiff(graph_of(function, SCALAR))
