"""The models inside the onnx package, against the outputs stored beside them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from tests.onnx_models.models import load, runtime_outputs

pytestmark = pytest.mark.slow

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
WITH_DATA = [
    p for kind in ("simple", "pytorch-*") for p in sorted(DATA.glob(f"{kind}/*/model.onnx"))
]
REFUSED = ("test_strnorm", "test_gradient")  # strings, and the Gradient operator


def tensors(folder, pattern):
    return [onnx.numpy_helper.to_array(onnx.load_tensor(p)) for p in sorted(folder.glob(pattern))]


@pytest.mark.parametrize("path", sorted(DATA.glob("light/*.onnx")), ids=lambda path: path.stem)
def test_light_models(path):
    # Their weights are fills, so a final softmax is uniform whatever goes into it.
    proto = onnx.load(path)
    if proto.graph.node[-1].op_type == "Softmax":
        proto.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=proto.graph.node.pop().input[0]))
    model, rng = load(proto), np.random.default_rng(0)
    inputs = {port.name: rng.random(port.shape, "f") for port in model.inputs}
    outputs = model.run(inputs)
    for name, expected in runtime_outputs(proto, inputs).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=2e-3)


@pytest.mark.parametrize("path", WITH_DATA, ids=lambda path: path.parent.name)
def test_models_with_data(path):
    if path.parent.name.startswith(REFUSED):
        with pytest.raises(ipusim.Error):
            load(path)
        return
    model = load(path)
    for folder in path.parent.glob("test_data_set_*"):
        outputs = model.run(dict(zip(model.input_names, tensors(folder, "input_*"), strict=True)))
        for actual, expected in zip(outputs.values(), tensors(folder, "output_*"), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)
