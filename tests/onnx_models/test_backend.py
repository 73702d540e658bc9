import numpy as np
import onnx
import pytest

import ipusim
from benchmarks import conformance
from ipusim import onnx_backend
from tests.onnx_models.models import parse

MODEL = parse("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
A, B = np.array([[5, 7], [1, 2]], np.float32)


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared = onnx_backend.prepare(MODEL, target="bow")
    assert (
        prepared.run([A, B])[0].tolist() == prepared.run({"b": B, "a": A})["y"].tolist() == [4, 5]
    )
    assert prepared.model.target == ipusim.target("bow")


def test_a_lone_node_infers_its_output_types():
    node = onnx.helper.make_node("TopK", ["x", "k"], ["values", "indices"])
    values, indices = onnx_backend.run_node(node, [A, np.array([1])])
    assert (values.tolist(), indices.tolist(), indices.dtype) == ([7], [1], np.int64)


def test_compatibility_is_answered_without_an_error():
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(MODEL, "CUDA")
    assert not onnx_backend.is_compatible(parse("g (float[2] x) => (y) { y = NonZero(x) }"))


@pytest.mark.slow
def test_a_case_of_each_operator_in_onnx_s_own_suite_still_passes():
    listed = set(conformance.PASSING.read_text().split())
    cases = {
        c.model.graph.node[-1].op_type: c for c in conformance.node_cases() if c.name in listed
    }
    assert len(listed) >= 2000 and len(cases) > 150
    for case in cases.values():
        conformance.run_case(case)
