"""Where PopXL's habits are not JAX's."""

import numpy as np
import pytest

from ipusim import popart, popxl
from ipusim.popxl import ops
from tests.popxl.running import evaluate, gradients, session, stored


def test_ties_get_the_whole_gradient_and_a_kink_gets_none():
    def build():
        x, y = popxl.variable([2.0, 2.0, 0.0, 0.0, -1.0]), popxl.variable([2.0])
        unary = [gradients(f, [x], 1)[1][0] for f in (ops.max, ops.abs, ops.l1)]
        return *unary, gradients(ops.min, [x[:4]], 1)[1][0], *gradients(ops.maximum, [x, y], 1)[1]

    signs, winners = [1, 1, 0, 0, -1], [1, 1, 0, 0, 0]
    expected = [winners, signs, signs, [0, 0, 1, 1], winners, [5]]
    assert [each.tolist() for each in evaluate(build)] == expected


def test_integers_have_gradients_through_casts_and_division():
    def build():
        x, y = popxl.variable([8]), popxl.variable([1])
        return gradients(lambda x, y: ops.cast(x * y + x / y, popxl.float32), [x, y], 3, [0])[1]

    assert evaluate(build)[0].tolist() == [6]


def test_gather_counts_negative_indices_from_the_end():
    def build():
        x = popxl.variable([1, 2, 3])
        return x[[-1, 0]], x[np.array(1)], ops.gather(x, popxl.constant([-1, 2]), zero_OOR=True)

    assert [each.tolist() for each in evaluate(build)] == [[3, 1], 2, [0, 3]]


def test_copies_into_graphs_do_not_mind_unit_axes():
    def build():
        def double(x: popxl.TensorByRef):
            x += x

        ir, scalar = popxl.gir(), popxl.variable(1.0)
        row = popxl.TensorSpec((1,), popxl.float32)
        ops.call(ir.create_graph(double, row), scalar)
        ops.repeat(ir.create_graph(double, row), 2, scalar)
        then, otherwise = (ir.create_graph(lambda x: x + 1, x) for x in (row, scalar))
        chosen = ops.conditional(popxl.constant(False), then, otherwise, [scalar], [scalar])
        return scalar, *ops.call(then, 4.0), *chosen

    assert [each.tolist() for each in evaluate(build)] == [8, [5], [9]]


def test_half_partials_of_one_matmul_change_its_values():
    a, b = np.random.default_rng(0).normal(size=(2, 16, 1024)).astype(np.float16)

    def build():
        x, y = popxl.variable(a), popxl.variable(b.T)
        return [ops.matmul(x, y, partials_type=each) for each in (popxl.float32, popxl.float16)]

    exact = a.astype(float) @ b.T.astype(float)
    in_float, in_half = (np.abs(each - exact).mean() for each in evaluate(build))
    assert in_float < in_half < 0.1


def test_misuse_is_explained():
    ir = popxl.Ir()
    with ir.main_graph:
        stream = stored(popxl.variable(0.5))
        with pytest.raises(TypeError, match=r"ir\.replica_grouping"):
            ops.collectives.replicated_all_reduce(popxl.variable(1.0), group=popart.CommGroup())
    with pytest.raises(TypeError, match=r"popxl\.Ir"):
        popxl.Session(ir.main_graph)
    with session(ir) as running:
        with pytest.raises(TypeError, match="dictionary"):
            running.run([1])
        with pytest.raises(popart.popart_exception, match="int32"):
            running.run_with_outputs({}, {stream: np.zeros((), np.int32)})
    with ir.main_graph, popxl.io_tiles():
        stored(ops.init((), popxl.float32))
    with pytest.raises(popart.popart_exception, match="numIOTiles"):
        session(ir)


def test_truth_values_stand_for_their_dtype():
    assert popxl.dtype.as_dtype(True) is popxl.dtype.as_dtype(False) is popxl.bool
