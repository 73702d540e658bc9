"""ONNX models, each through `ipusim.load` and through `popart.InferenceSession`."""

import numpy as np
import onnx
import optax

import ipusim
from ipusim import popart
from tests.golden.case import Result, indices, wave


def parsed(text, **initializers):
    # Opset 11 is the newest that PopART reads.
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": 11]> {text}')
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def mlp():
    text = """mlp (float[4, 8] x) => (float[4, 4] y) {
        hidden = Gemm<transB = 1>(x, w1, b1)
        active = Relu(hidden)
        logits = Gemm<transB = 1>(active, w2, b2)
        y = Softmax(logits)
    }"""
    weights = {"w1": wave(16, 8), "b1": wave(16), "w2": wave(4, 16, scale=0.3), "b2": wave(4)}
    return parsed(text, **weights), {"x": wave(4, 8, phase=1)}


def conv_batch_norm():
    text = """conv (float[2, 3, 8, 8] x) => (float[2, 4, 1, 1] y) {
        features = Conv<pads = [1, 1, 1, 1]>(x, kernel)
        normal = BatchNormalization(features, scale, bias, mean, variance)
        active = Relu(normal)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
        y = GlobalAveragePool(pooled)
    }"""
    norm = {name: wave(4, phase=n) for n, name in enumerate(["scale", "bias", "mean"])}
    model = parsed(text, kernel=wave(4, 3, 3, 3), variance=2 + wave(4), **norm)
    return model, {"x": wave(2, 3, 8, 8)}


def attention():
    text = """attention (float[2, 4, 8] x) => (float[2, 4, 8] y) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        keys = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, keys)
        root = Constant<value = float {2.828}>()
        scaled = Div(scores, root)
        shares = Softmax<axis = 2>(scaled)
        mixed = MatMul(shares, v)
        y = Add(x, mixed)
    }"""
    weights = {name: wave(8, 8, phase=n, scale=0.5) for n, name in enumerate(["wq", "wk", "wv"])}
    return parsed(text, **weights), {"x": wave(2, 4, 8)}


def embedding():
    text = """embedding (int64[2, 6] ids) => (float[2, 8] y) {
        rows = Gather(table, ids)
        y = ReduceMean<axes = [1], keepdims = 0>(rows)
    }"""
    return parsed(text, table=wave(32, 8)), {"ids": indices(2, 6, below=32).astype(np.int64)}


def loaded(proto, inputs, **options):
    model = ipusim.load(proto, options=ipusim.Options(**options))
    return Result(model.report(), model.ir(), model.run(inputs))


def in_a_session(proto, inputs):
    device = popart.DeviceManager().acquireAvailableDevice(1)
    session = popart.InferenceSession(proto.SerializeToString(), popart.DataFlow(1, ["y"]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return Result(session.report(), session.ir(), anchors)


def onnx_mlp():
    return loaded(*mlp())


def onnx_mlp_in_popart():
    return in_a_session(*mlp())


def onnx_conv_batch_norm():
    return loaded(*conv_batch_norm())


def onnx_conv_batch_norm_in_popart():
    return in_a_session(*conv_batch_norm())


def onnx_attention():
    return loaded(*attention())


def onnx_attention_in_popart():
    return in_a_session(*attention())


def onnx_embedding():
    return loaded(*embedding())


def onnx_embedding_in_popart():
    return in_a_session(*embedding())


def onnx_mlp_serialized_on_two_ipus():
    return loaded(*mlp(), ipus_per_replica=2, batch_serialization=2)


def onnx_trained():
    text = """regression (float[4, 8] x) => (float loss) {
        y = Gemm<transB = 1>(x, w, b)
        squares = Mul(y, y)
        loss = ReduceMean<keepdims = 0>(squares)
    }"""
    model = ipusim.load(parsed(text, w=wave(2, 8), b=wave(2)))
    trainer = ipusim.Trainer(model, optax.sgd(0.1), loss="loss")
    batch = {"x": wave(4, 8, phase=1)}
    state, loss = trainer.step(trainer.init(), batch)
    prepared = trainer.inspect(model.weights, batch)
    return Result(prepared.report, prepared.text(), {"loss": loss, "params": state.params})


PROGRAMS = [
    onnx_mlp,
    onnx_mlp_in_popart,
    onnx_conv_batch_norm,
    onnx_conv_batch_norm_in_popart,
    onnx_attention,
    onnx_attention_in_popart,
    onnx_embedding,
    onnx_embedding_in_popart,
    onnx_mlp_serialized_on_two_ipus,
    onnx_trained,
]
