"""A model with the metadata that PyTorch's default exporter writes."""

import numpy as np

from tests.onnx_models.models import parse

X = np.float32([[1, 2], [3, -1]])
PARAMETERS, LITERALS = ["gain", "val_0"], ["mask", "triu", "val_4"]


def exported():
    model = parse(
        """g (float[2,2] x) => (float loss) {
            h = MatMul(x, val_0)  a = Mul(h, mask)  b = Add(a, triu)  c = Add(b, val_4)
            d = Mul(c, gain)  e = Mul(d, d)  loss = ReduceMean<keepdims=0>(e) }""",
        opset=11,
        gain=np.float32(0.7),
        val_0=np.float32([[0.1, 0.2], [0.3, 0.4]]),
        mask=np.float32([1, 0.5]),
        triu=np.float32([[0, -1], [0, 0]]),
        val_4=np.float32(1e-3),
    )
    model.producer_name = "pytorch"
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature",
        value="p_gain: PARAMETER target='gain'\np_fc_weight: PARAMETER target='fc.weight'\n"
        "b_mask: BUFFER target='mask' persistent=True\nx: USER_INPUT",
    )
    kind = "pkg.torch.export.graph_signature.InputSpec.kind"
    folded = "pkg.onnxscript.optimizer.folded_from"
    for name, key, value in [
        ("gain", kind, "PARAMETER"),
        ("mask", kind, "BUFFER"),
        ("val_0", folded, "['fc.weight']"),
        ("triu", folded, "['full', 'val_2']"),
    ]:
        model.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    model.graph.value_info.add(name="val_4")
    return model
