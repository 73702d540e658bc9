"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import ipusim
from tests.checks import normal
from tests.onnx_models.models import (
    Call,
    assert_matches_runtime,
    assert_same,
    load,
    model_of,
    parse,
    runtime_outputs,
)


def ms(op_type, *inputs, **attributes):
    return Call(f"com.microsoft.{op_type}", *inputs, **attributes)


def octets(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


X, Y, Z = (normal(2, 3, 16, seed=seed) for seed in range(3))
GAIN, SHIFT, W = normal(16, seed=3), normal(16, seed=4), normal(16, 48, seed=5) / 4
IMAGE, KERNEL = normal(1, 2, 4, 4), normal(2, 2, 3, 3)
IDS, MASK = np.int32([[3, 0, 7], [1, 1, 15]]), np.int32([[1, 1, 1], [1, 1, 0]])
PAST = normal(2, 2, 2, 4, 8, seed=6)
COS, SIN = np.cos(normal(12, 4)), np.sin(normal(12, 4))

FUSIONS = [
    ms("FusedMatMul", X, Y, transB=1, alpha=0.5),
    ms("FusedMatMul", normal(3, 2, 4), normal(3, 2, 5), transA=1, transBatchA=1, transBatchB=1),
    ms("TransposeMatMul", X, Y, transA=1),
    ms("FusedGemm", X[0], Y[0], GAIN[:3], transB=1, beta=2.0, activation="Tanh"),
    ms("FusedGemm", X[0], W, activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.1),
    ms("FusedGemm", X[0], W, activation="Selu", activation_alpha=1.2, activation_gamma=0.7),
    ms("FusedConv", IMAGE, KERNEL, GAIN[:2], IMAGE, pads=[1] * 4, activation="Relu"),
    ms("FusedConv", IMAGE, KERNEL, activation="Clip", activation_params=[-1.0, 2.0]),
    ms("FusedConv", IMAGE, KERNEL, activation="LeakyRelu", activation_params=[0.2]),
    ms("Gelu", X),
    ms("BiasGelu", X, SHIFT),
    ms("FastGelu", X, SHIFT),
    ms("QuickGelu", X),
    ms("QuickGelu", X, alpha=1.0),
]

TABLES = W.T[:, :16].copy(), normal(5, 16), normal(2, 16)
NORMS = [
    Call("LayerNormalization", X, GAIN, SHIFT, outputs=3),
    Call("SimplifiedLayerNormalization", X, Y[0], axis=1, epsilon=0.1, outputs=2),
    ms("SkipLayerNormalization", X, Y[0], GAIN),
    ms("SkipLayerNormalization", X, Y, GAIN, SHIFT, GAIN, epsilon=0.1, outputs=4),
    ms("SkipSimplifiedLayerNormalization", X, Y, GAIN, SHIFT, epsilon=0.1, outputs=4),
    ms("EmbedLayerNormalization", IDS, 1 - MASK, *TABLES, GAIN, SHIFT, MASK, outputs=3),
    ms(
        "EmbedLayerNormalization",
        IDS,
        None,
        *TABLES[:2],
        None,
        GAIN,
        SHIFT,
        None,
        IDS % 5,
        outputs=2,
    ),
]


def attention(*inputs, **attributes):
    return ms("Attention", X, W, normal(48), *inputs, num_heads=2, **attributes)


def multi_head(*inputs, **attributes):
    return ms("MultiHeadAttention", *inputs, num_heads=2, **attributes)


ATTENTIONS = [
    attention(MASK, scale=0.2, mask_filter_value=-2.0),
    attention(np.int32([3, 1]), qkv_hidden_sizes=[12, 12, 24]),
    attention(np.int32([3, 2, 1, 0]), None, normal(1, 2, 3, 3)),
    attention(np.int32(normal(2, 3, 3) > -1)),
    attention(np.int32([[1] * 7, [0] + [1] * 6]), PAST, unidirectional=1, outputs=2),
    multi_head(X, Y, Z, normal(48), MASK, normal(2, 1, 3, 3), scale=0.2),
    multi_head(X, Y, Z, None, np.int32([7, 5]), None, *PAST, unidirectional=1, outputs=3),
    multi_head(X, *PAST, normal(48)),
    ms("RotaryEmbedding", X, IDS.astype(int) % 12, COS, SIN),
    ms("RotaryEmbedding", PAST[0], np.array([5]), COS, SIN, interleaved=1),
    ms("RotaryEmbedding", X, np.array([2]), COS, SIN, num_heads=1, rotary_embedding_dim=8),
]


def grouped(tokens, stored, lengths, *more, total=None, packed=False, **attributes):
    """Four query heads share two key heads. `lengths` counts the past and the new tokens."""
    batch = len(lengths)
    parts = [normal(batch, tokens, heads * 16, seed=n) for n, heads in enumerate([4, 2, 2])]
    new = [np.concatenate(parts, -1), None, None] if packed else parts
    past = [None, None] if stored is None else normal(2, batch, 2, stored, 16, seed=3)
    sizes = np.int32(lengths) - 1, np.int32(total or max(lengths))
    attributes = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **attributes}
    return ms("GroupQueryAttention", *new, *past, *sizes, *more, **attributes)


TURNS = np.cos(normal(12, 8)), np.sin(normal(12, 8))
GROUPED = [
    grouped(4, None, [4, 4], scale=0.1, softcap=0.7),
    grouped(4, 0, [4], *TURNS, packed=True, do_rotary=1, local_window_size=2),
    grouped(1, 5, [6, 3], *TURNS, do_rotary=1, rotary_interleaved=1, smooth_softmax=1),
    grouped(1, 9, [4, 7], *TURNS, np.array([[9], [2]]), do_rotary=1, local_window_size=3),
    grouped(3, 9, [7], None, None, None, normal(1, 4, 3, 7), normal(4), softcap=0.7),
    grouped(3, 9, [3], *TURNS, np.array([[4, 5, 6]]), do_rotary=1),
    grouped(3, 9, [3], total=9),
    grouped(3, 2, [5], causal=0),
    grouped(2, 3, [5], qk_output=1, outputs=4),
    grouped(2, 3, [5], qk_output=2, outputs=4),
]


def packed_product(bits, zero_points=None, *more, depth=48, **attributes):
    blocks = -(-depth // 16)
    weights, scales = octets(5, blocks, 2 * bits), normal(5 * blocks) / 2**bits
    sizes = {"K": depth, "N": 5, "bits": bits, "block_size": 16, **attributes}
    return ms("MatMulNBits", normal(2, 3, depth), weights, scales, zero_points, *more, **sizes)


def packed_lookup(*inputs, **attributes):
    return ms("GatherBlockQuantized", *inputs, block_size=16, **attributes)


ROWS, SCALES = np.array([[3, -1], [0, 9]]), normal(4, 3)
PACKED = [
    packed_product(4),
    packed_product(4, octets(5, 2), None, normal(5), depth=40),
    packed_product(4, normal(15) + 8),
    packed_product(4, normal(15), np.int32(np.arange(48) % 3)),
    packed_product(2, octets(5)),
    packed_product(8, octets(15), accuracy_level=1),
    packed_lookup(octets(4, 24), ROWS, SCALES),
    packed_lookup(octets(4, 24), ROWS, SCALES, octets(4, 2, seed=1)),
    packed_lookup(octets(4, 48), ROWS, SCALES, octets(4, 3, seed=1), bits=8),
]

A, B = (octets(3, 16), 0.02, np.uint8(120)), (octets(3, 16, seed=1), 0.03, np.uint8(100))
OUT, SIGNED = (0.047, np.uint8(90)), octets(16, 48).view(np.int8) // 2
PIXELS, STEPS = (octets(1, 2, 4, 4), *A[1:]), np.abs(normal(48)) / 200
BYTE_TABLES = octets(16, 16), octets(3, 16), octets(2, 16), octets(16), octets(16, seed=1)
QUANTIZED = [
    ms("QuantizeLinear", X, 0.001, np.int16(7)),
    ms("DequantizeLinear", *A),
    ms("DynamicQuantizeMatMul", X, SIGNED, STEPS, SIGNED[0], normal(48)),
    ms("MatMulIntegerToFloat", A[0], SIGNED, 0.02, STEPS, A[2], None, normal(48)),
    ms("QGemm", *A, *B, np.int32([5, -900, 40]), transB=1, alpha=0.5),
    ms("QGemm", *A, *B, None, *OUT, transA=1),
    ms("QAttention", octets(2, 3, 16), SIGNED, normal(48), 0.01, 0.005, MASK, A[2], num_heads=2),
    ms(
        "QEmbedLayerNormalization",
        *(IDS, MASK, *BYTE_TABLES, MASK, *[0.01] * 5, *[A[2]] * 5),
        outputs=2,
    ),
    ms("QLinearAdd", *A, *B, *OUT),
    ms("QLinearMul", *A, *B, OUT[0]),
    ms("QLinearSigmoid", *A, *OUT),
    ms("QLinearLeakyRelu", *A, *OUT, alpha=0.3),
    ms("QLinearSoftmax", *A, 1 / 256, np.uint8(0), opset=13),
    ms("QLinearAveragePool", *PIXELS, *OUT, kernel_shape=[2, 2]),
    ms("QLinearGlobalAveragePool", *PIXELS, *OUT),
    ms("QLinearConcat", *OUT, *A, *B, axis=1),
    ms("QLinearWhere", X[0] > 0, *A, *B, *OUT),
]

FAMILIES = {
    "fusions": FUSIONS,
    "norms": NORMS,
    "attentions": ATTENTIONS,
    "grouped": GROUPED,
    "packed": PACKED,
    "quantized": QUANTIZED,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_operator_matches_onnx_runtime(family):
    assert_matches_runtime(*model_of(FAMILIES[family], 13))


def outputs_of(run, *calls):
    return list(run(*model_of(calls, 21)).values())


def emulated(model, inputs):
    return load(model).run(inputs)


def test_forms_that_onnx_runtime_has_only_on_a_gpu_match_their_plain_forms():
    heads = [x.reshape(2, 3, 2, 8) for x in (X, Y, Z)]
    plain, gains = grouped(2, 3, [5]), [GAIN, SHIFT]
    normed = grouped(2, 3, [5], *[None] * 7, *gains, qk_norm_epsilon=0.1)
    rows = [x.reshape(1, 2, -1, 16) for x in plain.inputs[:2]]
    q, k = (
        (x * gain / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)).reshape(1, 2, -1)
        for x, gain in zip(rows, gains, strict=True)
    )
    plain.inputs = (q, k, *plain.inputs[2:])
    ours = multi_head(np.stack(heads, 3)), multi_head(X, np.stack(heads[1:], 3)), normed
    theirs = multi_head(X, Y, Z), multi_head(X, Y, Z), plain
    expected = outputs_of(runtime_outputs, *theirs, ms("FastGelu", X @ W, STEPS))
    actual = outputs_of(emulated, *ours, ms("GemmFastGelu", X, W, STEPS))
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize(
    "call",
    [
        grouped(4, 0, [4, 2], *TURNS, do_rotary=1),
        grouped(4, 9, [7, 5], *TURNS, *[None] * 7, np.int32([4, 2]), do_rotary=1, total=9),
    ],
    ids=["prompt", "chunk"],
)
def test_padded_tokens_leave_the_others_alone(call):
    (actual, *_), (expected, *_) = (outputs_of(run, call) for run in (emulated, runtime_outputs))
    np.testing.assert_allclose(actual[0], expected[0], atol=2e-5)
    np.testing.assert_allclose(actual[1, :2], expected[1, :2], atol=2e-5)


def test_a_cache_that_slides():
    steps = [(7, [7]), (1, [4, 6]), (1, [8, 11]), (3, [12])]  # new tokens, and lengths
    settings = {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
    calls = [grouped(tokens, 5, lengths, *TURNS, **settings) for tokens, lengths in steps]
    for a, b in zip(outputs_of(emulated, *calls), outputs_of(runtime_outputs, *calls), strict=True):
        assert a.shape == b.shape
        defined = slice(3) if a.ndim == 4 else slice(None)  # a cache surely holds a window
        np.testing.assert_allclose(a[:, :, defined], b[:, :, defined], atol=2e-5)


def test_the_scores_of_multi_head_attention():
    model, inputs = model_of(
        [multi_head(X, Y, Z, None, None, normal(2, 2, 3, 7), *PAST, outputs=4)], 13
    )
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # not inferred
    assert_matches_runtime(model, inputs)


def test_packed_zero_points_count_beside_group_indices():
    """ONNX Runtime drops them there, so groups in their usual order are compared with none."""
    in_order = packed_product(4, octets(10), np.int32(np.arange(48) // 16))
    (expected,) = outputs_of(runtime_outputs, packed_product(4, octets(10)))
    np.testing.assert_allclose(outputs_of(emulated, in_order)[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "has_zeros", "axes"),
    [
        ("int4", True, (0, 1)),
        ("int4", False, (0, 1)),
        ("uint4", False, (0, 1)),
        ("uint4", True, (1, 1)),
        ("int4", False, (1, 0)),
    ],
)
def test_lookups_in_a_table_of_a_4_bit_type(dtype, has_zeros, axes):
    blocks = (48, 3) if axes[1] else (3, 48)
    model = parse(
        f"""g (int64[2,2] ids) => (y) {{ y = com.microsoft.GatherBlockQuantized
            <block_size = 16, gather_axis = {axes[0]}, quantize_axis = {axes[1]}>
            (table, ids, scales {", zeros" * has_zeros}) }}""",
        table=octets(48, 48).astype(getattr(ml_dtypes, dtype)),
        zeros=octets(*blocks, seed=1).astype(getattr(ml_dtypes, dtype)),
        scales=normal(*blocks),
    )
    loaded = assert_matches_runtime(model, {"ids": ROWS * 5})
    largest = max(x.nbytes for x in loaded.inspect().program.main.inputs)
    assert largest == (48 * 24 if axes == (0, 1) else 48 * 48)


def test_reports_find_the_library_ops_inside():
    calls = [ms("BiasGelu", X, SHIFT), *NORMS[3:5], ATTENTIONS[0], GROUPED[3]]
    model, inputs = model_of(calls, 13)
    for node in model.graph.node:  # statistics that are asked for keep a norm's insides
        del node.output[1:]
    names = [node.output[0] for node in model.graph.node]
    for info in [info for info in model.graph.output if info.name not in names]:
        model.graph.output.remove(info)
    ops = load(model).inspect(inputs).program.ops()
    found = sorted(op.attrs["name"] for op in ops if op.kind == "composite")
    assert found == ["gelu_erf", "layer_norm", "rms_norm", "softmax", "softmax"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (ms("MoE", X), "does not implement this operator of ONNX Runtime's. Export"),
        (ms("Gelu", X, mode=1), r"\(node .*\): .* 'mode'"),
        (ms("NhwcMaxPool", X), "ORT_ENABLE_EXTENDED or lower"),
        (ms("FusedGemm", X[0], W, activation="Cube"), "FusedGemm node .* activation 'Cube'"),
        (attention(do_rotary=1), "Attention node .* its do_rotary. Export"),
        (multi_head(X, Y, Z, None, np.zeros(8, np.int32)), r"mask of shape \(8,\)"),
        (grouped(1, 4, [5], k_quant_type="PER_TENSOR"), "its k_quant_type. Export"),
        (grouped(1, 4, [9], total=5), "its seqlens_k does not suit"),
        (packed_product(4, weight_prepacked=1), "its weight_prepacked. Export"),
        (packed_product(4, N=6), "do not suit K=48 and N=6"),
    ],
)
def test_what_does_not_act_is_refused(call, message):
    with pytest.raises(ipusim.Error, match=message):
        outputs_of(emulated, call)


def saved(model, level, path):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    settings.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return path


def test_a_file_that_the_optimizer_saved(tmp_path):
    model = parse(
        """g (float[1,2,4,4] x) => (float[1,48] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, kernel)  r = HardSigmoid(c)
            f = Flatten(r)  g = Gemm(f, v)  h = LeakyRelu(g)
            s = Sigmoid(h)  t = Mul(h, s)  m = MatMul(t, w)  y = Div(m, two) }""",
        kernel=KERNEL,
        v=normal(32, 16),
        w=W,
        two=np.float32(2),
    )
    path, inputs = saved(model, "ORT_ENABLE_EXTENDED", tmp_path / "saved.onnx"), {"x": IMAGE}
    assert all(name in path.read_bytes() for name in (b"FusedConv", b"FusedGemm", b"FusedMatMul"))
    assert_same(load(path).run(inputs), runtime_outputs(model, inputs))


def test_a_layout_for_one_processor_says_how_to_save_the_file():
    model = parse("g (float[1,8,2,2] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    with pytest.raises(ipusim.Error, match=r"node 'y'.*ORT_ENABLE_EXTENDED or lower"):
        load(model)
