"""Operators that read an image at places which arrive as data."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.convolution import add_bias
from ipusim._operators.standard.indexing import positions
from ipusim._operators.standard.resize import cubic_weight
from ipusim._operators.standard.windows import window
from ipusim._operators.values import Tensor, along, widened
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

Taps = list[tuple[Tensor, Tensor]]
"""Along one axis: whole-numbered places, each with its weight."""


def _taps(mode: str, place: Tensor) -> Taps:
    if mode == "nearest":
        return [(jnp.rint(place), jnp.ones_like(place))]
    below = jnp.floor(place)
    if mode == "linear":
        return [(below, 1 - (place - below)), (below + 1, place - below)]
    if mode == "cubic":
        return [(below + k, cubic_weight(below + k - place, -0.75, jnp)) for k in range(-1, 3)]
    raise Error(f"{mode!r} is not a mode of interpolation")


def _terms(image: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """The weighted neighbours in an image of shape (channels, *sizes). Outside it is zero."""
    terms = []
    for corner in itertools.product(*taps):
        weight: Tensor = 1
        index = []
        for (place, share), size in zip(corner, image.shape[1:], strict=True):
            weight = weight * jnp.where((place >= 0) & (place < size), share, 0)
            index.append(jnp.clip(place, 0, size - 1).astype(np.int32))
        terms.append(image[:, *index] * weight)
    return terms


def _interpolate(image: Tensor, taps: Sequence[Taps]) -> Tensor:
    return functools.reduce(jnp.add, _terms(image, taps))


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = mode.removeprefix("bi")
    if grid.shape[-1] != x.ndim - 2 or x.ndim > 7:
        raise Error(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}")

    def fold_in(place: Tensor, size: int) -> Tensor:
        if padding_mode == "zeros":
            return place
        if padding_mode == "reflection" and size > 1:
            low, span = (0, size - 1) if align_corners else (-0.5, size)
            place = low + span - jnp.abs(jnp.abs(place - low) % (2 * span) - span)
        elif padding_mode not in ("border", "reflection"):
            raise Error(f"{padding_mode!r} is not a padding_mode")
        return jnp.clip(place, 0, size - 1)

    def axis_taps(unit: Tensor, size: int) -> Taps:
        place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        if mode == "cubic":
            return [(fold_in(tap, size), weight) for tap, weight in _taps(mode, place)]
        return _taps(mode, fold_in(place, size))

    def sample(image: Tensor, units: Tensor) -> Tensor:
        sizes = enumerate(image.shape[1:])  # the grid lists the innermost axis first
        return _interpolate(image, [axis_taps(units[..., -1 - axis], n) for axis, n in sizes])

    data = widened(x) if is_float(x.dtype) else x.astype(np.float32)
    return jax.vmap(sample)(data, widened(grid)).astype(x.dtype)


@operator("DeformConv")
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    batch, channels, *sizes = x.shape
    sliding, rank = window(sizes, w.shape[2:], **geometry), len(sizes)
    counts = sliding.output_sizes(sizes)
    kernel = np.indices(sliding.kernel).reshape(rank, -1)
    offset = widened(offset).reshape(batch, offset_group, kernel.shape[1], rank, *counts)
    regular = [
        along(kernel[axis] * sliding.dilations[axis], 0, 1 + rank)
        + along(np.arange(counts[axis]) * sliding.strides[axis], 1 + axis, 1 + rank)
        - sliding.pads[axis][0]
        for axis in range(rank)
    ]

    def sample(image: Tensor, shift: Tensor) -> Tensor:
        places = [shift[:, axis] + regular[axis].astype(shift.dtype) for axis in range(rank)]
        return _interpolate(image, [_taps("linear", place) for place in places])

    images = widened(x).reshape(batch, offset_group, channels // offset_group, *sizes)
    columns = jax.vmap(jax.vmap(sample))(images, offset)
    if mask is not None:
        columns = columns * mask.reshape(batch, offset_group, 1, -1, *counts)
    columns = columns.astype(x.dtype).reshape(batch, group, -1, int(np.prod(counts)))
    y = jnp.matmul(w.reshape(group, len(w) // group, -1), columns)
    return add_bias(y.reshape(batch, len(w), *counts), bias)


@operator("RoiAlign")
def roi_align(
    node: Node,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
) -> Tensor:
    centred = node.opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    bins = (output_height, output_width)

    def axis_samples(axis: int, start: Tensor, end: Tensor) -> tuple[Taps, Tensor, Tensor]:
        """Taps of shape (bins, samples), which samples count, and how many do."""
        size, count = x.shape[2 + axis], bins[axis]
        step = (end - start if centred else jnp.maximum(end - start, 1)) / count
        # The adaptive number of samples is data, so room is made for a region as big as the image.
        room = sampling_ratio or -(-size // count) + 1
        samples = jnp.asarray(sampling_ratio or jnp.clip(jnp.ceil(step), 0, room), step.dtype)
        index = jnp.arange(room, dtype=step.dtype)
        place = start + step * (
            jnp.arange(count)[:, None] + (index + 0.5) / jnp.maximum(samples, 1)
        )
        inside = (place >= -1) & (place <= size)
        shape = (count, room, 1, 1) if axis == 0 else (count, room)
        taps = [
            (tap.reshape(shape), (weight * inside).reshape(shape))
            for tap, weight in _taps("linear", jnp.clip(place, 0, size - 1))
        ]
        return taps, (index < samples).reshape(shape[1:]), samples

    def pool(roi: Tensor, image: Tensor) -> Tensor:
        left, top, right, bottom = widened(roi) * spatial_scale - (0.5 if centred else 0)
        rows, row_counts, row_samples = axis_samples(0, top, bottom)
        columns, column_counts, column_samples = axis_samples(1, left, right)
        terms = _terms(jnp.asarray(widened(x))[image], [rows, columns])
        counted, total = row_counts & column_counts, row_samples * column_samples
        if mode == "max":
            best = jnp.where(counted, functools.reduce(jnp.maximum, terms), -np.inf).max((2, 4))
            return jnp.where(total > 0, best, 0)
        return jnp.where(counted, sum(terms), 0).sum((2, 4)) / jnp.maximum(total, 1)

    if mode not in ("avg", "max"):
        raise Error(f"mode is 'avg' or 'max', not {mode!r}")
    if not sampling_ratio:
        extents = (rois[:, 2:] - rois[:, :2]) * spatial_scale
        room = np.array([x.shape[3] + output_width, x.shape[2] + output_height], np.float32)
        node.require(extents <= room, "a region is larger than the image; set sampling_ratio")
    return jax.vmap(pool)(rois, positions(node, batch_indices, len(x))).astype(x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    def members(start: Tensor, end: Tensor, bins: int, size: int) -> Tensor:
        """Of shape (bins, size): whether an element lies in a bin."""
        edges = jnp.arange(bins + 1)[:, None] * (jnp.maximum(end - start + 1, 1) / bins)
        place = jnp.arange(size) - start
        return (place >= jnp.floor(edges[:-1])) & (place < jnp.ceil(edges[1:]))

    def pool(roi: Tensor) -> Tensor:
        left, top, right, bottom = jax.lax.round(roi[1:] * spatial_scale)
        rows = members(top, bottom, pooled_shape[0], x.shape[2])
        columns = members(left, right, pooled_shape[1], x.shape[3])
        image = jnp.asarray(x)[roi[0].astype(np.int32)]
        by_row = jnp.where(rows[:, :, None], image[:, None], -np.inf).max(2)
        best = jnp.where(columns, by_row[:, :, None], -np.inf).max(3)
        return jnp.where(rows.any(1)[:, None] & columns.any(1), best, 0)

    return jax.vmap(pool)(widened(rois))
