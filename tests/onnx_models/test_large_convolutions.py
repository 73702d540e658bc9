"""The host's routes for large convolutions change the graph that runs, and not the values."""

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.lowering.xla import winograd
from ipusim.lowering.xla.host_passes import halves
from tests.checks import normal
from tests.onnx_models.models import assert_matches_runtime, parse

KERNEL = normal(5, 4, 3, 3) / 6


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", 4)
    monkeypatch.setattr(winograd, "LEAST_SIDE", 2)
    monkeypatch.setattr(halves, "LEAST_PRODUCTS", 1)


def kinds(program):
    return {op.kind for op in program.ops()}


@pytest.mark.parametrize("seed", range(4))
def test_winograd_on_random_maps(seed):
    random = np.random.default_rng(seed)
    (height, width), pads = random.integers(4, 14, 2), random.integers(0, 3, 4).tolist()
    text = f"g (float[3,4,{height},{width}] x) => (y) {{ y = Conv <pads = {pads}> (x, k) }}"
    model = assert_matches_runtime(parse(text, k=KERNEL), {"x": normal(3, 4, height, width) / 4})
    assert "winograd" in kinds(model.inspect().runnable) - kinds(model.inspect().program)
    np.testing.assert_array_equal(model.weights["k"], KERNEL)


@pytest.mark.parametrize("options", [{"numerics": "ipu"}, {"execution": "tiled"}])
def test_no_winograd_where_the_order_of_sums_is_the_ipus(options):
    model = parse("g (float[2,4,8,8] x) => (y) { y = Conv(x, k) }", k=KERNEL)
    prepared = ipusim.load(model, options=options).inspect()
    assert "winograd" not in kinds(prepared.runnable) and prepared.runnable_half is None


@pytest.mark.parametrize(
    ("samples", "last", "is_halved"),
    [
        (4, "Softmax <axis = 1>", True),
        (3, "Softmax <axis = 1>", False),
        (4, "Softmax <axis = 0>", False),
        (4, "Transpose <perm = [1, 0, 2, 3]>", False),
    ],
)
def test_halves_only_where_samples_stay_apart(samples, last, is_halved):
    text = f"g (float[{samples},4,8,8] x) => (y) {{ c = Conv(x, k) y = {last} (c) }}"
    model = assert_matches_runtime(parse(text, k=KERNEL), {"x": normal(samples, 4, 8, 8) / 4})
    half = model.inspect().runnable_half
    assert (half and half.main.outputs[0].shape[0]) == (2 if is_halved else None)


def test_a_transformed_kernel_outlives_its_file(tmp_path):
    kernel = normal(16, 4, 3, 3)
    model = parse("g (float[2,4,8,8] x) => (y) { y = Conv(x, k) }", k=kernel)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    loaded = ipusim.load(tmp_path / "m.onnx")
    loaded.run({"x": normal(2, 4, 8, 8)})
    (tmp_path / "m.data").unlink()
    assert "winograd" in kinds(loaded.inspect().runnable)
    np.testing.assert_array_equal(loaded.weights["k"], kernel)
