import pytest

from ipusim.lowering.xla.host_passes import batch_blocks
from tests.checks import normal
from tests.onnx_models.models import assert_matches_runtime, parse

X, KERNEL = normal(8, 2, 6, 6), normal(4, 2, 1, 1)


@pytest.mark.parametrize(("axis", "is_blocked"), [(1, True), (0, False)])
def test_blocks_change_the_graph_and_not_the_values(monkeypatch, axis, is_blocked):
    monkeypatch.setattr(batch_blocks, "BLOCK_BYTES", 1200)
    model = parse(
        f"""g (float[8,2,6,6] x) => (y) {{
            c = Conv(x, k)
            s = Softmax <axis = {axis}> (c)
            p = GlobalMaxPool(s)
            y = ReduceSum <keepdims = 0> (p)
        }}""",
        k=KERNEL,
    )
    prepared = assert_matches_runtime(model, {"x": X}).inspect()
    assert any(op.kind == "loop" for op in prepared.runnable.ops()) == is_blocked
    assert not any(op.kind == "loop" for op in prepared.program.ops())
