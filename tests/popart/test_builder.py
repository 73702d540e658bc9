import numpy as np
import onnx
import pytest

from ipusim import popart
from tests.popart.running import Model, assert_same, device, normal, run

Refused = popart.popart_exception
X = normal(2, 3)


def test_ids_and_queries():
    b = popart.Builder()
    x, y = b.addInputTensor(popart.TensorInfo(X)), b.addInputTensor("FLOAT", [3, 5])
    w, count = b.addInitializedInputTensor(X), b.addInitializedInputTensor(np.array([1]), "n")
    first, second = b.aiOnnx.matmul([x, y]), b.aiOnnx.matmul([w, y], "named")
    with b.nameScope("a"), b.nameScope("b"):
        inner = b.reshape_const(b.aiOnnx, [first], [-1])
    b.addOutputTensor(inner)
    assert [x, y, w, count] == b.getInputTensorIds() == ["input", "input/1", "init_input", "n"]
    assert [first, second, inner] == ["MatMul:0", "MatMul:0/1", "a/b/Reshape:0"]
    assert b.getOutputTensorIds() == [inner] and first in b.getValueTensorIds()
    assert b.getTrainableTensorIds() == [w] and b.isInitializer(w) and not b.isInitializer(x)
    assert (b.getTensorShape(inner), b.getTensorDtypeString(count)) == ([10], "int64")
    onnx.checker.check_model(onnx.load_from_string(b.getModelProto()), full_check=True)


def test_tensor_info():
    info = popart.TensorInfo("FLOAT16", (2, 3))
    assert (info.shape(), info.data_type_lcase()) == ([2, 3], "float16")
    assert info == popart.TensorInfo(np.float16, [2, 3]) == popart.TensorInfo(X.astype(np.float16))
    with pytest.raises(Refused, match="FLOAT"):
        popart.TensorInfo("FLOT", [])


def test_opsets():
    b = popart.Builder()
    assert b.aiOnnx.version == 10
    with pytest.raises(RuntimeError, match="already defined as 10"):
        _ = b.aiOnnxOpset9
    with pytest.raises(ValueError, match="12"):
        popart.Builder(opsets={"ai.onnx": 12})
    assert not hasattr(b.aiOnnx, "cumsum") and hasattr(popart.Builder().aiOnnxOpset11, "cumsum")


def test_a_saved_model_can_be_built_on(tmp_path):
    m = Model()
    y = m.onnx.add([m.input(X), w := m.weight(X)])
    m.builder.saveInitializersExternally([w], tmp_path / "weights.bin")
    m.builder.saveModelProto(tmp_path / "model.onnx")
    assert (tmp_path / "weights.bin").read_bytes() == X.tobytes()
    m.builder = popart.Builder(str(tmp_path / "model.onnx"))
    z = m.builder.aiOnnx.add([y, y])
    assert z != y and m.builder.getTensorShape(z) == [2, 3]
    assert_same(m.run([z])[z], 4 * X)


@pytest.mark.parametrize(
    ("kind", "value"),
    {
        "Int64": 3,
        "Int64Vector": [1, 2],
        "Float": 0.5,
        "FloatVector": [0.5],
        "String": "a",
        "StringVector": ["a", "b"],
    }.items(),
)
def test_node_attributes(kind, value):
    m = Model()
    b, node = m.builder, {m.onnx.relu([m.input(X)])}
    b.addNodeAttribute("own", value, node)
    assert getattr(b, f"get{kind}NodeAttribute")("own", node) == value
    assert b.getAllNodeAttributeNames(node) == ["own"]
    with pytest.raises(Refused, match="already"):
        b.addNodeAttribute("own", value, node)
    b.removeNodeAttribute("own", node)
    assert not b.nodeHasAttribute("own", node)


def test_scopes_nest():
    m = Model()
    b, x = m.builder, m.input(X)
    with b.virtualGraph(1), b.pipelineStage(2):
        with b.virtualGraph(3):
            inner = m.onnx.relu([x])
        outer = m.onnx.relu([x])
    b.executionPhase(outer, 4)
    assert [b.getVirtualGraph(inner), b.getVirtualGraph(outer)] == [3, 1]
    assert [b.getPipelineStage(inner), b.getExecutionPhase(outer)] == [2, 4]
    assert not b.hasVirtualGraph()


def test_refusals():
    m = Model()
    x, image = m.input(X), m.input(normal(1, 1, 3, 3))
    for call, message in [
        (lambda: m.onnx.add([x]), "invalid number of inputs 1. Must be 2"),
        (lambda: m.onnx.relu(["inptu"]), "input"),
        (lambda: m.onnx.conv([image, image], strides=[1]), "strides"),
        (lambda: m.builder.setSerializeMatMul({m.onnx.relu([x])}, "none"), "MatMul"),
        (lambda: m.builder.setAvailableMemoryProportion(m.onnx.relu([x]), 2), "must be in"),
        (lambda: m.builder.getTensorShape(m.onnx.matmul([x, x])), "MatMul"),
        (lambda: popart.Builder(b"not a model"), "ONNX"),
    ]:
        with pytest.raises(Refused, match=message):
            call()
    with pytest.raises(TypeError, match="list"):
        m.onnx.relu(x)


def test_custom_ops():
    m = Model()
    (y,) = m.builder.customOp("Scale", 1, "ai.graphcore", [m.input(X)], {"scale": 2.0})
    m.builder.addNodeAttribute("own", 1, {z := m.onnx.neg([y])})
    assert_same(m.run([z])[z], -2 * X)
    compiled = m.builder.customOp("Cube", 1, "com.example", [y], {})
    with pytest.raises(Refused, match=r"ipusim\.custom_op"):
        m.session(compiled)


def test_graph_transformer():
    m = Model()
    w, shape, _ = m.weight(X), m.weight(np.array([6])), m.input(X, "unused")
    y = m.onnx.reshape([m.onnx.add([m.input(X, "x"), w]), shape])
    transformer = popart.GraphTransformer(m.builder.getModelProto())
    transformer.convertFloatsToHalfs()
    transformer.convertAllFixedPointInitializersToConstants()
    transformer.removeUnusedInputs()
    proto = transformer.getModelProto()
    assert popart.Builder(proto).getInputTensorIds() == [w, "x"]
    session = popart.InferenceSession(proto, popart.DataFlow(1, [y]), device())
    session.prepareDevice()
    assert_same(run(session, {"x": X})[y], 2 * X.astype(np.float16).ravel())
