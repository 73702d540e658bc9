"""Small ONNX models, and ONNX Runtime as the judge of what they compute."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import ipusim

OPTIONS = ipusim.Options(verify_passes=True, when_out_of_memory="ignore")
onnxruntime.set_default_logger_severity(4)


def parse(text, opset=18, **weights):
    """A model from ONNX's text syntax, with `weights` as its initializers."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def load(model, **arguments):
    return ipusim.load(model, **{"options": OPTIONS, **arguments})


def runtime_outputs(model, inputs):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, settings)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(actual, expected, tolerance=2e-5, label=""):
    assert list(actual) == list(expected)
    for name in expected:
        pair = actual[name], expected[name]
        for a, b in zip(*pair, strict=True) if isinstance(pair[1], list) else [pair]:
            assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{name} {label}"
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=f"{name} {label}")


def assert_matches_runtime(model, *feeds, tolerance=2e-5):
    loaded = load(model)
    for inputs in feeds:
        assert_same(loaded.run(inputs), runtime_outputs(model, inputs), tolerance)
    return loaded


class Call:
    """One node. Arrays are fed at run time; lists and scalars are initializers; None is absent."""

    def __init__(self, op_type, *inputs, outputs=1, **attributes):
        self.op_type, self.inputs, self.outputs = op_type, inputs, outputs
        self.attributes = attributes

    def __repr__(self):
        shown = [x.shape if isinstance(x, np.ndarray) else x for x in self.inputs]
        return f"{self.op_type}{shown}{self.attributes}"


def model_of(calls, opset):
    """One model that holds all the calls side by side, and its inputs."""
    graph, feeds = helper.make_graph([], "calls", [], []), {}
    for number, call in enumerate(calls):
        names = ["" if x is None else f"x{number}_{i}" for i, x in enumerate(call.inputs)]
        for name, x in zip(names, call.inputs, strict=True):
            if isinstance(x, np.ndarray):
                feeds[name] = x
                kind = helper.np_dtype_to_tensor_dtype(x.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
            elif x is not None:
                value = np.asarray(x)
                value = value.astype(np.float32) if value.dtype == float else value
                graph.initializer.append(numpy_helper.from_array(value, name))
        results = [f"{call!r} {number}:{index}" for index in range(call.outputs)]
        domain, _, op_type = call.op_type.rpartition(".")
        graph.node.append(
            helper.make_node(op_type, names, results, domain=domain, **call.attributes)
        )
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feeds
