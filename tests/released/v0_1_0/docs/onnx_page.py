import numpy as np
import onnx

import ipusim

proto = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 18]>
    tiny (float[batch, 2] x) => (float[batch, 2] y) <float[2, 2] w = {1, 2, 3, -4}> {
        h = MatMul(x, w)
        y = Relu(h)
    }
""")
onnx.save(proto, "tiny.onnx")

model = ipusim.load("tiny.onnx", shapes={"x": (8, 2)}, target="bow")
assert model.run({"x": np.ones((8, 2), np.float32)})["y"][0].tolist() == [4, 0]
assert model.report().fits


node = onnx.helper.make_node("ArgMax", ["x"], ["y"], keepdims=0)
assert ipusim.onnx_backend.run_node(node, [np.float32([1, 5, 2])])[0] == 1


import optax


def loss(weights, batch):
    return ((model.apply(weights, {"x": batch})["y"] - 1) ** 2).mean()


trainer = ipusim.Trainer(loss, optax.sgd(0.01))
state, batch = trainer.init(model.weights), np.ones((8, 2), np.float32)
state, before = trainer.step(state, batch)
state, after = trainer.step(state, batch)
assert after < before
