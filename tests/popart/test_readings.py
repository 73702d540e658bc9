"""Operators to which PopART gives a meaning of its own."""

import numpy as np
import pytest

from tests.popart.running import GRADIENT, Model, assert_same, normal


@pytest.mark.parametrize("right", [0, 1])
def test_bucketize_puts_nan_last(right):
    m, values = Model(), np.float32([-1, 0, 1, 2, 2.5, 7, np.inf, np.nan])
    edges = [np.float32([0, 1, 2, 2, 7])[:count] for count in (1, 4, 5)]
    ys = [m.graphcore.bucketize([m.input(values), m.input(each)], right) for each in edges]
    for y, each in zip(m.run(ys).values(), edges, strict=True):
        assert y.tolist() == np.searchsorted(each, values, ("left", "right")[right]).tolist()


def test_a_scan_of_untyped_rows_joins_its_results():
    m, vector, matrix = Model(), normal(3), normal(2, 3)
    body = m.builder.createSubgraphBuilder()
    body.addOutputTensor(body.aiOnnx.concat([body.addUntypedInputTensor() for _ in range(2)], 0))
    (y,) = m.onnx.scan([m.input(vector), m.input(matrix)], 1, body, 2, [0, -1], [], [], [1])
    assert_same(m.run([y])[y], np.vstack([vector, matrix]).T[::-1].ravel())


def test_halves_stay_halves_beside_float32_parameters():
    m, x = Model(), normal(4, 2).astype(np.float16)
    data, ones = m.input(x), np.ones(2, np.float16)
    scaled = m.onnx.mul([m.input(np.float32([3])), data])
    clipped = m.onnx.clip([data, m.onnx.constant(np.float32([0]))])
    parameters = [m.weight(each) for each in (ones, ones, ones, np.ones(2, np.float32))]
    y, _, variance, *_ = m.onnx.batchnormalization([data, *parameters], 5, momentum=0.5)
    results = m.run([scaled, clipped, variance], m.graphcore.identityloss([y]))
    assert_same(results[scaled], x * 3)
    assert_same(results[clipped], x.clip(0))
    assert_same(results[variance], (1 + x.astype(np.float32).var(0)) / 2)


def test_a_scatter_reads_the_corner_of_its_updates():
    m, updates = Model(), normal(2, 3)
    operands = np.zeros((2, 3), np.float32), np.int32([[1, 0]]), updates
    y = m.onnx.scatter([m.input(each, f"x{n}") for n, each in enumerate(operands)], 0)
    loss, (dy,) = m.weighted_sum([y])
    results = m.run([y, GRADIENT + "x2"], loss)
    assert_same(results[y], np.float32([[0, updates[0, 1], 0], [updates[0, 0], 0, 0]]))
    assert_same(results[GRADIENT + "x2"], np.float32([[dy[1, 0], dy[0, 1], 0], [0, 0, 0]]))


def test_a_transposed_convolution_cuts_the_end_unless_told_upper():
    m, x, w = Model(), normal(1, 1, 4), normal(1, 1, 2)
    operands, whole = [m.input(x), m.input(w)], np.convolve(x.ravel(), w.ravel())
    plain = m.onnx.convtranspose(operands, output_shape=[4])
    upper = m.onnx.convtranspose(operands, output_shape=[4], auto_pad="SAME_UPPER")
    results = m.run([plain, upper])
    assert_same(results[plain].ravel(), whole[:-1])
    assert_same(results[upper].ravel(), whole[1:])


@pytest.mark.parametrize(
    ("opset", "scale", "attributes", "places"),
    [
        (10, 2, {"mode": "linear"}, np.arange(6) / 2 - 0.25),
        (11, 1.3, {"nearest_mode": "floor"}, [0, 0, 1]),
        (
            11,
            1.5,
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
            np.arange(4) * 2 / 3.5,
        ),
    ],
)
def test_a_resize_goes_by_its_scales(opset, scale, attributes, places):
    m, x = Model(opset), normal(3)
    region = [""] if opset > 10 else []
    y = m.onnx.resize([m.input(x), *region, m.onnx.constant(np.float32([scale]))], **attributes)
    assert_same(m.run([y])[y], np.interp(places, range(3), x).astype(np.float32))


def test_the_two_lstms_agree():
    m = Model()
    x, w, r, b = normal(5, 2, 3), normal(1, 28, 3), normal(1, 28, 7), normal(1, 56)
    gates = [2, 0, 3, 1]
    weights = np.concatenate([w, r], 2).reshape(4, 7, 10)[gates].transpose(0, 2, 1)
    biases = b.reshape(2, 4, 7).sum(0)[gates]
    standard = m.onnx.lstm([m.input(each) for each in (x, w, r, b, np.int32([5, 5]))], 1)[0]
    own = m.graphcore.lstm([m.input(each) for each in (x, weights, biases)])[0]
    results = m.run([standard, own])
    assert_same(results[standard][:, 0], results[own], tolerance=1e-6)


def test_gemm_takes_batches():
    m, a, b, c = Model(), normal(2, 1, 5), normal(4, 5), normal(4)
    y = m.onnx.gemm([m.input(a), m.input(b), m.input(c)], 2.0, 0.5, 0, 1)
    assert_same(m.run([y])[y], 2 * a @ b.T + c / 2)
