"""Published models, downloaded by name, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from benchmarks.models import onnx_exports
from tests.onnx_models.models import load, runtime_outputs

pytestmark = pytest.mark.slow


def assert_within(tolerance, path, inputs):
    model = load(path)
    outputs, expected = model.run(inputs), runtime_outputs(path, inputs)
    for name in expected:
        np.testing.assert_allclose(outputs[name], expected[name], rtol=0, atol=tolerance)
    assert model.report().cycles > 0


def test_minilm_as_published():
    pytest.importorskip("huggingface_hub")
    assert_within(1e-4, *onnx_exports.minilm())


def test_minilm_after_the_transformer_optimizer(tmp_path):
    pytest.importorskip("huggingface_hub")
    path, inputs = onnx_exports.fused_minilm(tmp_path)
    op_types = {node.op_type for node in onnx.load(path).graph.node}
    assert {"Attention", "BiasGelu", "SkipLayerNormalization"} <= op_types
    assert_within(1e-4, path, inputs)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", onnx_exports.EXPORTED)
def test_pytorch_exports(name, dynamo, tmp_path):
    pytest.importorskip("transformers")
    # The last two have outputs of up to a few hundred.
    tolerance = 1e-4 if name in ("resnet-50", "vit") else 2e-3
    assert_within(tolerance, *onnx_exports.export(name, tmp_path, dynamo=dynamo))
