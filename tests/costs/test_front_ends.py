"""Every front end reaches the library ops."""

import numpy as np
import onnx
import onnx.parser
import pytest

import ipusim
from ipusim import popart, popxl

SHAPE = (64, 256)
NODES = {
    "softmax": "Softmax(x)",
    "log_softmax": "LogSoftmax(x)",
    "gelu": 'Gelu<approximate="tanh">(x)',
    "gelu_erf": "Gelu(x)",
    "relu": "Relu(x)",
    "layer_norm": "LayerNormalization(x, scale, scale)",
}


@pytest.mark.parametrize("patterns", ["default", "none"])
@pytest.mark.parametrize("name", NODES)
def test_onnx(name, patterns):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]>'
        f"g (float[64,256] x, float[256] scale) => (float[64,256] y) {{ y = {NODES[name]} }}"
    )
    report = ipusim.load(model, options=ipusim.Options(patterns=patterns)).report()
    assert report.library_ops == (name,)


def test_popxl():
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable(np.ones(SHAPE, "float32"))
        vector = popxl.variable(np.ones(SHAPE[1], "float32"))
        y = popxl.ops.softmax(popxl.ops.gelu(popxl.ops.layer_norm(x, vector, vector)), 1)
        popxl.ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
    assert set(popxl.Session(ir, "ipu_model").report().library_ops) == {
        "layer_norm",
        "gelu",
        "softmax",
    }


def test_popart():
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", SHAPE))
    y = builder.aiOnnx.softmax([builder.aiGraphcore.gelu([x])], 1)
    device = popart.DeviceManager().createIpuModelDevice({})
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [y]), device)
    session.prepareDevice()
    assert set(session.report().library_ops) == {"gelu", "softmax"}
