"""A decoder as onnxruntime-genai's builder lays it out, with 4-bit weights and a cache."""

import numpy as np
import pytest

from tests.checks import normal
from tests.onnx_models.models import assert_same, load, parse, runtime_outputs

pytestmark = pytest.mark.slow

LAYERS, WORDS, HIDDEN, HEADS, SHARED, WIDTH, PLACES = 4, 2048, 256, 8, 2, 32, 16
CACHES = [f"{part}{layer}" for layer in range(LAYERS) for part in ("key", "value")]
MATRICES = {
    "qkv": (HIDDEN, (HEADS + 2 * SHARED) * WIDTH),
    "out": (HIDDEN, HIDDEN),
    "gate": (HIDDEN, 3 * HIDDEN),
    "up": (HIDDEN, 3 * HIDDEN),
    "down": (3 * HIDDEN, HIDDEN),
}
LAYER = f"""
    packed# = MatMul(normed#, qkv#)
    mixed#, key#, value# = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {SHARED}, do_rotary = 1>
        (packed#, "", "", past_key#, past_value#, last, total, cos, sin)
    attended# = MatMul(mixed#, out#)
    inner#, "", "", middle# = com.microsoft.SkipSimplifiedLayerNormalization(sum#, attended#, gain)
    g# = MatMul(inner#, gate#)  s# = Sigmoid(g#)  a# = Mul(g#, s#)
    u# = MatMul(inner#, up#)  h# = Mul(a#, u#)  fed# = MatMul(h#, down#)
    normed@, "", "", sum@ = com.microsoft.SkipSimplifiedLayerNormalization(middle#, fed#, gain)
"""


@pytest.fixture(scope="module")
def decoder():
    """ONNX Runtime's own quantizer packs the weights."""
    quantizing = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    shapes = {f"{name}{n}": shape for n in range(LAYERS) for name, shape in MATRICES.items()}
    shapes |= {"table": (WORDS, HIDDEN), "head": (HIDDEN, WORDS)}
    angles = np.outer(np.arange(PLACES), 1e4 ** -np.linspace(0, 1, WIDTH // 2)).astype("f")
    cache = f"float[batch,{SHARED},length,{WIDTH}]"
    model = parse(
        f"""g (int64[batch,tokens] ids, int64[batch,length] mask,
               {", ".join(f"{cache} past_{name}" for name in CACHES)})
        => (float[batch,tokens,{WORDS}] logits, {", ".join(f"{cache} {x}" for x in CACHES)}) {{
            count = ReduceSum(mask, one)  less = Sub(count, one)  last = Cast <to = 6> (less)
            shape = Shape <start = 1> (mask)  size = Squeeze(shape)  total = Cast <to = 6> (size)
            sum0 = Gather(table, ids)
            normed0 = SimplifiedLayerNormalization(sum0, gain)
            {"".join(LAYER.replace("#", str(n)).replace("@", str(n + 1)) for n in range(LAYERS))}
            logits = MatMul(normed{LAYERS}, head) }}""",
        21,
        one=[1],
        gain=1 + normal(HIDDEN) / 8,
        cos=np.cos(angles),
        sin=np.sin(angles),
        **{name: normal(*shape, seed=n) / 16 for n, (name, shape) in enumerate(shapes.items())},
    )
    model.ir_version = 10
    quantizer = quantizing.MatMulNBitsQuantizer(
        model, block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    op_types = {node.op_type for node in quantizer.model.model.graph.node}
    assert {"MatMulNBits", "GatherBlockQuantized"} <= op_types and "MatMul" not in op_types
    return quantizer.model.model, sum(map(np.prod, shapes.values()))


@pytest.mark.parametrize(("batch", "capacity"), [(2, 0), (1, PLACES)], ids=["growing", "fixed"])
def test_a_prompt_and_then_several_steps(decoder, batch, capacity):
    model, _ = decoder
    loaded, length = load(model), 6
    ids = np.random.default_rng(0).integers(0, WORDS, (batch, length))
    ours = theirs = dict.fromkeys(CACHES, np.zeros((batch, SHARED, capacity, WIDTH), np.float32))
    programs = set()
    for _ in range(5):
        mask = np.tile(np.arange(capacity or length) < length, (batch, 1)).astype(np.int64)
        ours, theirs = (
            {"ids": ids, "mask": mask, **{f"past_{name}": past[name] for name in CACHES}}
            for past in (ours, theirs)
        )
        ours, theirs = loaded.run(ours), runtime_outputs(model, theirs)
        assert_same(ours, theirs, 1e-4)
        programs.add(loaded.inspect())
        ids, length = theirs["logits"][:, -1:].argmax(-1), length + 1
    assert len(programs) == (2 if capacity else 5)


def test_the_weights_are_costed_at_their_packed_size(decoder):
    model, parameters = decoder
    shapes = {"batch": 1, "tokens": 1, "length": PLACES}
    inputs = load(model, shapes=shapes).inspect().program.main.inputs
    held = sum(x.nbytes for x in inputs if x.name.startswith("weights/"))
    # Each block of 32 has a scale of 32 bits and a zero point of 4.
    assert held == pytest.approx(parameters * (4 + 36 / 32) / 8, rel=0.01)
