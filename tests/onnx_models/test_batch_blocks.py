import jax
import numpy as np
import pytest

from ipusim.lowering.xla.execute import execute
from ipusim.lowering.xla.host_passes import batch_blocks
from tests.checks import normal
from tests.onnx_models.models import load, parse, runtime_outputs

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
    program = load(model).inspect().program
    blocked = batch_blocks.in_batch_blocks(program)
    assert any(op.kind == "loop" for op in blocked.ops()) == is_blocked
    given = {"inputs/x": X, "weights/k": KERNEL.transpose(2, 3, 1, 0)}
    (y,) = jax.jit(lambda values: execute(blocked, values).outputs)(given).values()
    np.testing.assert_allclose(y, runtime_outputs(model, {"x": X})["y"], 1e-5)
