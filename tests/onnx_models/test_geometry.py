"""Windows, resampling and slices with random attributes, against ONNX Runtime."""

import os
import random

import numpy as np
import pytest

from tests.checks import normal
from tests.onnx_models.models import Call, assert_matches_runtime, model_of

ROUNDS = int(os.environ.get("IPUSIM_FUZZ_SCALE", 1))


def image(rng, channels=2):
    sizes = [rng.randint(5, 9) for _ in range(rng.choice([1, 2, 2, 3]))]
    return normal(1, channels, *sizes, seed=rng.randrange(99))


def sliding(rng, rank):
    kernel = [rng.randint(1, 3) for _ in range(rank)]
    attributes = {"kernel_shape": kernel, "strides": [rng.randint(1, k) for k in kernel]}
    if rng.random() < 0.3:
        return attributes | {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = [rng.randrange(k) for k in kernel * 2]
    return attributes | {"pads": pads, "dilations": [rng.randint(1, 2) for _ in kernel]}


def convolution(rng):
    x, group = image(rng, 4), rng.choice([1, 2, 4])
    attributes = sliding(rng, x.ndim - 2)
    w = normal(4, 4 // group, *attributes["kernel_shape"])
    op_type = rng.choice(["Conv", "ConvTranspose"])
    if op_type == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [rng.randrange(step) for step in attributes["strides"]]
    return Call(op_type, x, w.tolist(), normal(4), group=group, **attributes)


def pooling(rng):
    x = image(rng)
    attributes = sliding(rng, x.ndim - 2)
    if "pads" in attributes:
        attributes["ceil_mode"] = rng.randrange(2)
    if rng.random() < 0.5:
        return Call("AveragePool", x, count_include_pad=rng.randrange(2), **attributes)
    return Call("MaxPool", x, outputs=rng.randint(1, 2), **attributes)


def resizing(rng):
    x, mode = normal(1, 2, rng.randint(2, 7), rng.randint(2, 7)), ["nearest", "linear", "cubic"]
    places = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {"mode": rng.choice(mode), "coordinate_transformation_mode": rng.choice(places)}
    if attributes["mode"] == "nearest":
        attributes["nearest_mode"] = rng.choice(["floor", "ceil", "round_prefer_ceil"])
    if rng.random() < 0.5:
        return Call("Resize", x, None, None, [1, 2, 2, rng.randint(2, 12)], **attributes)
    return Call("Resize", x, None, [1, 1, rng.choice([1.7, 2, 3]), 1.5], **attributes)


def slicing(rng):
    start, end = (rng.choice([rng.randint(-9, 9), -(2**63), 2**31]) for _ in range(2))
    return Call("Slice", image(rng), [start], [end], [-1], [rng.choice([-3, -1, 1, 2])])


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("draw", [convolution, pooling, resizing, slicing])
def test_fuzzed_attributes_match_onnx_runtime(draw, seed):
    rng = random.Random(seed)
    assert_matches_runtime(*model_of([draw(rng) for _ in range(12)], 19))


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    "places",
    [
        *("asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
        *("tf_half_pixel_for_nn", "align_corners", "tf_crop_and_resize"),
    ],
)
def test_nearest_resize_picks_the_pixels_of_onnx_runtime(places, rounding):
    rng, calls = random.Random(places + rounding), []
    for _ in range(150 * ROUNDS):
        old, new = rng.sample(range(4, 64), 2)
        roi = [rng.choice([0, 0.1, -0.2]), 0.9] if "crop" in places else None
        scale = rng.choice([0.3, 0.7, 1.3, 1.6, 2.1, 2.4, 2.9] + ([] if roi else [1.1, new / old]))
        how = rng.choice([(None, [new]), ([scale],)])
        attributes = {"coordinate_transformation_mode": places, "nearest_mode": rounding}
        calls.append(Call("Resize", np.arange(old, dtype="f").tolist(), roi, *how, **attributes))
    assert_matches_runtime(*model_of(calls, 19))


@pytest.mark.parametrize(("kind", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_nearest_resize_of_old_opsets_matches_onnx_runtime(kind, opset):
    rng, least = random.Random(0), 10 if kind == "Upsample" else 3
    scales = ([1, 1, *(rng.randint(least, 30) / 10 for _ in "hw")] for _ in range(40 * ROUNDS))
    calls = [Call(kind, normal(1, 1, 4, rng.randint(4, 40)), scale) for scale in scales]
    assert_matches_runtime(*model_of(calls, opset))
