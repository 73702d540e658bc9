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


def test_a_cast_between_integer_widths_changes_the_declared_type():
    for given, wanted in ((np.int64, onnx.TensorProto.INT32), (np.int32, onnx.TensorProto.INT64)):
        node = onnx.helper.make_node("Cast", ["x"], ["y"], to=wanted)
        (y,) = onnx_backend.run_node(node, [A.astype(given)])
        assert y.dtype == onnx.helper.tensor_dtype_to_np_dtype(wanted)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ReduceMean", [np.array([2**30] * 4)], {}),
        ("Pow", [np.array([2]), np.array([40])], {}),
        ("Cast", [np.float32([3e9])], {"to": onnx.TensorProto.INT64}),
        ("Cast", [np.int32([-1])], {"to": onnx.TensorProto.UINT64}),
        ("BitShift", [np.uint64([3]), np.uint64([31])], {"direction": "LEFT"}),
        ("Div", [np.array([-(2**31)]), np.array([-1])], {}),
        ("ReduceMax", [np.zeros(0, np.int64)], {}),
        (
            "ScatterElements",
            [np.array([2**30]), np.array([0]), np.array([2**30])],
            {"reduction": "add"},
        ),
    ],
)
def test_a_64_bit_result_never_wraps_in_silence(op_type, inputs, attributes):
    node = onnx.helper.make_node(op_type, ["a", "b", "c"][: len(inputs)], ["y"], **attributes)
    with pytest.raises(ipusim.Error, match="does not survive narrowing"):
        onnx_backend.run_node(node, inputs)


def test_compatibility_is_answered_without_an_error():
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(MODEL, "CUDA")
    assert not onnx_backend.is_compatible(
        parse("g (float[2] x) => (y) { y = StringNormalizer(x) }")
    )


@pytest.mark.slow
def test_a_case_of_each_operator_in_onnx_s_own_suite_still_passes():
    listed = set(conformance.PASSING.read_text().split())
    cases = {
        c.model.graph.node[-1].op_type: c for c in conformance.node_cases() if c.name in listed
    }
    assert len(listed) >= 2000 and len(cases) > 150
    for case in cases.values():
        conformance.run_case(case)
