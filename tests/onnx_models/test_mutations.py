"""Damaged models give ONNX Runtime's result or an `ipusim.Error`."""

import os
import random

import numpy as np
import onnx
import pytest

import ipusim
from tests.checks import normal
from tests.onnx_models.models import assert_same, load, parse, runtime_outputs

SCALE = int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))
INPUTS = {"x": normal(1, 2, 4, 4), "ids": np.array([2, 0])}
MODEL = parse(
    """g (float[1,2,4,4] x, int64[2] ids) => (float[A,B] y) {
        c = Conv <pads = [1, 1, 0, 0], strides = [1, 1], group = 1> (x, kernel, bias)
        n = BatchNormalization <epsilon = 0.1> (c, bias, bias, bias, variance)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (n)
        r = Reshape(p, shape)
        t = Transpose <perm = [1, 0]> (r)
        s = Slice(t, starts, ends)
        e = Gather <axis = 0> (table, ids)
        j = Concat <axis = 0> (s, e)
        w = Softmax <axis = 1> (j)
        m = MatMul(w, table)
        y = Loop(trips, "", m) <body = b (int64 i, bool on, float[A,B] v) => (go, u) {
            go = Identity(on)
            u = LeakyRelu <alpha = 0.5> (v)
        }>
    }""",
    kernel=normal(3, 2, 2, 2),
    bias=normal(3),
    variance=np.ones(3, np.float32),
    shape=[3, -1],
    starts=[1],
    ends=[9],
    table=normal(3, 3),
    trips=2,
)
NUMBERS = [-(2**63), -7, -2, -1, 0, 1, 2, 3, 5, 2**31, 2**40]
OP_TYPES = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def damage_bytes(rng):
    data = bytearray(MODEL.SerializeToString())
    at = rng.randrange(len(data))
    data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)


def damage_fields(rng):
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    graph = model.graph
    node, tensor = rng.choice(graph.node), rng.choice(graph.initializer)
    attribute = rng.choice([a for each in graph.node for a in each.attribute])
    match rng.randrange(8):
        case 0:
            node.op_type = rng.choice(OP_TYPES)
        case 1:
            node.input[rng.randrange(len(node.input))] = rng.choice(rng.choice(graph.node).input)
        case 2:
            del node.attribute[:]
        case 3 if attribute.ints:
            attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
        case 3 | 4 if attribute.HasField("i"):
            attribute.i = rng.choice(NUMBERS)
        case 5 if tensor.data_type == onnx.TensorProto.INT64 and tensor.dims:
            tensor.raw_data = np.array(rng.choices(NUMBERS, k=tensor.dims[0])).tobytes()
        case 6:
            tensor.data_type = rng.randrange(30)
        case 7:
            tensor.dims.insert(0, rng.choice(NUMBERS))
        case _:
            model.opset_import[0].version = rng.randrange(30)
    return model.SerializeToString()


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("damage", [damage_bytes, damage_fields])
def test_fuzzed_models_are_right_or_refused(damage, seed):
    rng, refused = random.Random(seed), 0
    for number in range(30):
        data = damage(rng)
        try:
            outputs = load(data).run(INPUTS)
        except ipusim.Error:
            refused += 1
            continue
        try:
            expected = runtime_outputs(onnx.ModelProto.FromString(data), INPUTS)
        except Exception:
            continue  # ONNX Runtime is stricter about what a run does not need
        if all(np.abs(value).max(initial=0) < 1e6 for value in expected.values()):
            assert_same(outputs, expected, 1e-3, label=f"mutation {number}")
    assert refused
