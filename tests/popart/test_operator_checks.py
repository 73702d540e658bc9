"""The edges of what operators accept."""

import numpy as np
import pytest

from ipusim import popart
from tests.popart.running import Model, assert_same, normal

INDEX, MAX = np.zeros(1, np.uint32), popart.ScatterReduction.Max
CTC = [normal(4, 1, 3), INDEX[None], INDEX + 4, INDEX + 1]


@pytest.mark.parametrize(
    ("method", "operands", "attributes", "message"),
    [
        ("scatterreduce", [normal(1, 3), INDEX], {"axis_size": 2, "axis": 0}, "partial broadcast"),
        ("scatterreduce", [np.ones(1, np.int8), INDEX], {"axis_size": 2, "reduction": MAX}, "int8"),
        ("groupnormalization", [normal(2, 2), normal(1), normal(2)], {"num_groups": 1}, "scales"),
        ("ctcloss", CTC, {"blank": 3}, "3 classes"),
        ("ctcloss", [CTC[0], normal(1, 1), *CTC[2:]], {}, "integers"),
    ],
)
def test_refusals(method, operands, attributes, message):
    m = Model()
    y = getattr(m.graphcore, method)([m.input(x) for x in operands], **attributes)
    with pytest.raises(popart.popart_exception, match=message):
        m.session(y)


def test_an_old_softmax_of_a_vector_has_rows_of_one():
    m = Model(opset=10)
    x = m.input(normal(3))
    y, logarithm = m.onnx.softmax([x]), m.onnx.logsoftmax([x])
    got = m.run([y, logarithm])
    assert_same(got[y], np.ones(3, np.float32))
    assert_same(got[logarithm], np.zeros(3, np.float32))
