"""Pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.indexing import positions
from ipusim._operators.standard.windows import Window, window
from ipusim._operators.values import Tensor, along, extreme_value, ints, widened


def _padding(sliding: Window, sizes: Sequence[int], ceil_mode: int) -> list[tuple[int, int]]:
    """The stated padding, extended at the end for a last window that overhangs it."""
    counts = sliding.output_sizes(sizes, ceil_mode)
    return [
        (before, max(0, (count - 1) * stride + span - size - before))
        if ceil_mode
        else (before, after)
        for size, count, stride, span, (before, after) in zip(
            sizes, counts, sliding.strides, sliding.spans, sliding.pads, strict=True
        )
    ]


def _pool(
    x: Tensor, identity: Any, combine: Callable[..., Tensor], sliding: Window, ceil_mode: int
) -> Tensor:
    return lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        combine,
        (1, 1, *sliding.kernel),
        (1, 1, *sliding.strides),
        [(0, 0), (0, 0), *_padding(sliding, x.shape[2:], ceil_mode)],
        window_dilation=(1, 1, *sliding.dilations),
    )


@operator("MaxPool")
def max_pool(
    node: Node, x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> tuple[Tensor, ...]:
    sizes = x.shape[2:]
    sliding = window(sizes, **geometry)
    lowest = extreme_value(x.dtype, highest=False)
    if not node.wants(1) and max(sliding.dilations) == 1:
        return (_pool(x, lowest, lax.max, sliding, ceil_mode),)
    # JAX has neither the indices nor the gradient of a dilated window, so go tap by tap.
    padding = [(0, 0), (0, 0), *_padding(sliding, sizes, ceil_mode)]
    taps = list(sliding.taps(sliding.output_sizes(sizes, ceil_mode)))

    def by_tap(values: Tensor, fill: Any) -> Tensor:
        padded = jnp.pad(values, padding, constant_values=fill)
        return jnp.stack([padded[:, :, *tap] for tap in taps])

    places = jnp.arange(x.size).reshape(x.shape)
    if storage_order:
        places = places.reshape(*x.shape[:2], *sizes[::-1])
        places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    candidates, sources = by_tap(x, lowest), by_tap(places, -1)
    best = candidates.max(0)
    winner = jnp.argmax((candidates == best) & (sources >= 0), 0, keepdims=True)
    return best, jnp.take_along_axis(sources, winner, 0)[0]


@operator("AveragePool")
def average_pool(
    node: Node, x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    sliding = window(x.shape[2:], **geometry)
    total = _pool(widened(x), 0, lax.add, sliding, ceil_mode)
    counts = []
    for axis, size in enumerate(x.shape[2:]):
        before, after = sliding.pads[axis]
        node.allocate_on_host(total.shape[2 + axis], sliding.kernel[axis])
        starts = np.arange(total.shape[2 + axis]) * sliding.strides[axis] - before
        places = starts[:, None] + np.arange(sliding.kernel[axis]) * sliding.dilations[axis]
        low, high = (-before, size + after) if count_include_pad else (0, size)
        count = ((places >= low) & (places < high)).sum(1).astype(total.dtype)
        counts.append(count[0] if (count == count[0]).all() else along(count, 2 + axis, x.ndim))
    return (total / functools.reduce(jnp.multiply, counts)).astype(x.dtype)


@operator("LpPool")
def lp_pool(x: Tensor, *, p: int = 2, ceil_mode: int = 0, **geometry: Any) -> Tensor:
    sliding = window(x.shape[2:], **geometry)
    total = _pool(jnp.abs(widened(x)) ** p, 0, lax.add, sliding, ceil_mode)
    return (total ** (1 / p)).astype(x.dtype)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    reduce: Any = jnp.max if node.op_type == "GlobalMaxPool" else jnp.mean
    return reduce(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = jnp.sum(jnp.abs(widened(x)) ** p, tuple(range(2, x.ndim)), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)


@operator("MaxUnpool", static=["output_shape"])
def max_unpool(
    node: Node, x: Tensor, indices: Tensor, output_shape: Tensor = None, **geometry: Any
) -> Tensor:
    sliding = window(x.shape[2:], **geometry)
    sizes = [
        (size - 1) * stride + kernel - sum(pad)
        for size, stride, kernel, pad in zip(
            x.shape[2:], sliding.strides, sliding.kernel, sliding.pads, strict=True
        )
    ]
    shape = node.allocate([*x.shape[:2], *sizes] if output_shape is None else ints(output_shape))
    places = positions(node, indices, math.prod(shape)).ravel()
    return jnp.zeros(math.prod(shape), x.dtype).at[places].set(x.ravel()).reshape(shape)
