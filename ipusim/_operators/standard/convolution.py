"""Convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.windows import split_padding, window
from ipusim._operators.values import Tensor, along, ints
from ipusim.ir.errors import Error


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    plain = tuple(range(x.ndim))
    kernel = _kernel_shape(list(w.shape[2:]), kernel_shape)
    sliding = window(x.shape[2:], kernel, **geometry)
    sliding.output_sizes(x.shape[2:])
    y = lax.conv_general_dilated(
        x,
        w,
        sliding.strides,
        sliding.pads,
        rhs_dilation=sliding.dilations,
        dimension_numbers=lax.ConvDimensionNumbers(plain, plain, plain),
        feature_group_count=group,
    )
    return add_bias(y, bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    **geometry: Any,
) -> Tensor:
    sizes, kernel = x.shape[2:], _kernel_shape(w.shape[2:], kernel_shape)
    sliding = window(sizes, kernel, auto_pad=auto_pad, **geometry)
    extra = output_padding or [0] * len(sizes)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [size * stride for size, stride in zip(sizes, sliding.strides, strict=True)]
    pads = sliding.pads
    if output_shape:
        totals = [
            (size - 1) * stride + span + more - wanted
            for size, stride, span, more, wanted in zip(
                sizes,
                sliding.strides,
                sliding.spans,
                extra,
                output_shape[-len(sizes) :],
                strict=True,
            )
        ]
        halves = split_padding([max(total, 0) for total in totals], auto_pad)
        pads = tuple(
            (before, total - before) for (before, _), total in zip(halves, totals, strict=True)
        )
    w = transposed_kernel(w, group)
    padding = [
        (span - 1 - before, span - 1 - after + more)
        for span, (before, after), more in zip(sliding.spans, pads, extra, strict=True)
    ]
    y = lax.conv_general_dilated(
        x, w, [1] * len(sizes), padding, sliding.strides, sliding.dilations, None, group
    )
    return add_bias(y, bias)


def transposed_kernel(w: Tensor, group: int) -> Tensor:
    """The kernel of the plain convolution that computes a transposed one."""
    inputs, outputs, *kernel = w.shape
    w = jnp.reshape(w, (group, inputs // group, outputs, *kernel)).swapaxes(1, 2)
    w = w.reshape(group * outputs, inputs // group, *kernel)
    return jnp.flip(w, tuple(range(2, w.ndim)))


@operator("Col2Im", static=["image_shape", "block_shape"])
def columns_to_image(
    node: Node, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any
) -> Tensor:
    sizes = ints(image_shape)
    sliding = window(sizes, ints(block_shape), **geometry)
    counts = sliding.output_sizes(sizes)
    batch, taps = x.shape[0], math.prod(sliding.kernel)
    x = jnp.reshape(x, (batch, x.shape[1] // taps, taps, *counts))
    padded = [size + sum(pad) for size, pad in zip(sizes, sliding.pads, strict=True)]
    image = jnp.zeros(node.allocate([*x.shape[:2], *padded]), x.dtype)
    for index, tap in enumerate(sliding.taps(counts)):
        image = image.at[:, :, *tap].add(x[:, :, index])
    inside = [slice(pad[0], pad[0] + size) for size, pad in zip(sizes, sliding.pads, strict=True)]
    return image[:, :, *inside]


def add_bias(y: Tensor, bias: Tensor) -> Tensor:
    if bias is None:
        return y
    if bias.shape != y.shape[1:2]:
        raise Error(f"a bias of shape {bias.shape} does not suit {y.shape[1]} channels")
    return y + along(bias, 1, y.ndim)


def _kernel_shape(actual: Sequence[int], stated: Sequence[int] | None) -> Sequence[int]:
    if stated and list(stated) != list(actual):
        raise Error(f"kernel_shape is {list(stated)}, but the weights' is {list(actual)}")
    return actual
