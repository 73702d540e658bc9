"""Normalisation, convolution, recurrent and spline layers."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.graphcore import readings
from ipusim._operators.graphcore.domain import graphcore, surroundings
from ipusim._operators.node import Node
from ipusim._operators.standard.normalization import batch_normalization, group_norm
from ipusim._operators.standard.random import dropped
from ipusim._operators.values import Tensor, along, widened
from ipusim.ir.errors import Error


@graphcore("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> tuple[Tensor, ...]:
    return group_norm(x, scale, bias, num_groups, epsilon, surroundings().strided_groups)


@graphcore("BatchNormalization")
def unbiased_batch_normalization(
    node: Node, x: Tensor, *parameters: Tensor, momentum: float = 0.9, **attributes: Any
) -> tuple[Tensor, ...]:
    """ONNX's, except that the running variance is the unbiased one, as in PyTorch."""
    results = list(batch_normalization(node, x, *parameters, momentum=momentum, **attributes))
    if len(results) > 1:
        count = x.size // parameters[3].size
        results[2] = results[2] + results[4] * ((1 - momentum) / max(count - 1, 1))
    return tuple(results)


@graphcore("ShapedDropout")
def shaped_dropout(node: Node, x: Tensor, *, shape: Sequence[int], ratio: float = 0.5) -> Tensor:
    if not 0 <= ratio < 1:
        raise Error(f"its ratio must be at least 0 and below 1, not {ratio}")
    if jnp.broadcast_shapes(tuple(shape), x.shape) != x.shape:
        raise Error(f"a mask of shape {list(shape)} does not broadcast to {list(x.shape)}")
    if not node.evaluator.training:
        return x
    return dropped(x, jax.random.bernoulli(node.key(), 1 - ratio, tuple(shape)), ratio)


@graphcore("NormalizeImage")
def normalize_image(
    image: Tensor, offsets: Tensor, scales: Tensor, *, scale: float = 1.0
) -> Tensor:
    """Channels come last, and the three gain a fourth of zeros."""
    if image.shape[-1] != 3:
        raise Error(f"the last axis must hold 3 channels, not {image.shape[-1]}")
    y = (jnp.asarray(image, np.float32) * scale - jnp.ravel(offsets)) * jnp.ravel(scales)
    return jnp.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, 1)]).astype(offsets.dtype)


@graphcore("MultiConv")
def multi_conv(
    *operands: Tensor,
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    outPads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    inDilations: Sequence[int] = (),
    numConvs: int = 0,
) -> tuple[Tensor, ...]:
    """The operands are data, kernel and bias of each in turn, and the lists are joined likewise."""
    lists = [iter(each) for each in (strides, dilations, inDilations, pads, outPads)]
    results = []
    for first in range(0, len(operands), 3):
        x, kernel = operands[first : first + 2]
        bias = operands[first + 2] if first + 2 < len(operands) else None
        rank = x.ndim - 2
        steps, spread, in_spread = ([next(each, 1) for _ in range(rank)] for each in lists[:3])
        inner, outer = (
            np.reshape([next(each, 0) for _ in range(2 * rank)], (2, rank)).T.tolist()
            for each in lists[3:]
        )
        groups = x.shape[1] // kernel.shape[1]
        y = lax.conv_general_dilated(
            x, kernel, steps, inner, in_spread, spread, feature_group_count=groups
        )
        y = lax.pad(y, np.zeros((), y.dtype), [(a, b, 0) for a, b in [(0, 0), (0, 0), *outer]])
        results.append(y if bias is None else y + along(bias, 1, y.ndim))
    return tuple(results)


@graphcore("LSTM")
def lstm(
    x: Tensor,
    weights: Tensor,
    biases: Tensor = None,
    initial: Tensor = None,
    lengths: Tensor = None,
    *,
    outputFullSequence: int = 1,
) -> tuple[Tensor, Tensor]:
    """`weights` is [4, inputs + hidden, hidden]: the forget, input, cell and output gates."""
    as_onnx = [1, 3, 0, 2]  # input, output, forget, cell
    inputs = x.shape[-1]
    w, r = (
        jnp.concatenate([part[gate].T for gate in as_onnx])[None]
        for part in (weights[:, :inputs], weights[:, inputs:])
    )
    if biases is not None:
        biases = jnp.concatenate(
            [*(biases[gate] for gate in as_onnx), jnp.zeros(biases.size, x.dtype)]
        )
        biases = biases[None]
    start = () if initial is None else (initial[:1], initial[1:])
    lengths = None if lengths is None else lengths.astype(np.int32)
    outputs, h, c = readings.lstm(x, w, r, biases, lengths, *start)
    if start and lengths is not None:  # an empty sequence keeps its state, which ONNX clears
        h, c = (jnp.where(lengths[:, None] > 0, *each) for each in zip((h, c), start, strict=True))
    return outputs[:, 0] if outputFullSequence else h[0], c[0]


# The polynomial pieces of a B-spline by degree, with the highest power first.
_SPLINES = {
    1: np.array([[-1, 1], [1, 0]]),
    2: np.array([[1, -2, 1], [-2, 2, 1], [1, 0, 0]]) / 2,
    3: np.array([[-1, 3, -3, 1], [3, -6, 0, 4], [-3, 3, 3, 1], [1, 0, 0, 0]]) / 6,
}


@graphcore("SplineBasis")
def spline_basis(
    pseudo: Tensor, kernel_size: Tensor, is_open: Tensor, *, degree: int = 1
) -> tuple[Tensor, Tensor]:
    if degree not in _SPLINES:
        raise Error(f"its degree is 1, 2 or 3, not {degree}")
    sizes = jnp.asarray(kernel_size, np.int32)
    # One row for each combination of pieces, the first dimension changing fastest.
    pieces = np.array(list(itertools.product(range(degree + 1), repeat=len(sizes))))[:, ::-1]
    position = (widened(pseudo) * (sizes - degree * is_open.astype(np.int32)))[:, None]
    knot = jnp.floor(position)
    factors = jnp.zeros(())
    for coefficients in np.moveaxis(_SPLINES[degree][pieces], -1, 0).astype(np.float32):
        factors = factors * (position - knot) + coefficients
    places = (knot.astype(np.int32) + pieces) % sizes * (jnp.cumprod(sizes) // sizes)
    return factors.prod(-1).astype(pseudo.dtype), places.sum(-1, dtype=np.int32)


@graphcore("SplineWeighting")
def spline_weighting(x: Tensor, weight: Tensor, basis: Tensor, index: Tensor) -> Tensor:
    kernels = jnp.take(widened(weight), index, 0, mode="clip")
    return jnp.einsum("ei,esio,es->eo", widened(x), kernels, widened(basis)).astype(x.dtype)
