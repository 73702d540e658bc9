"""Images at another size, and at given points."""

import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from ipusim._operators.values import along, widened
from ipusim._torch.aten.registry import aten
from ipusim.ir.editing import with_entry

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SCALES = ("scales_d", "scales_h", "scales_w")


def _shares(op: Any, named: dict[str, Any], shape: Any, axis: int) -> np.ndarray:
    """How much of each element along one axis goes to each new one. PyTorch's kernel tells, from
    the identity matrix, so every way of rounding a coordinate is its own."""
    size, rank = shape[axis + 2], len(shape) - 2
    arguments = {key: x for key, x in named.items() if key not in ("self", "input")}
    for key, neutral in ("output_size", 2), ("scale_factors", 1):
        if arguments.get(key):
            arguments[key] = with_entry((neutral,) * rank, axis, arguments[key][axis])
    for other, key in enumerate(_SCALES[-rank:]):
        if other != axis and key in arguments:
            arguments[key] = None
    # The other axes have two elements, as the kernels that antialias go wrong with one.
    identity = torch.eye(size, dtype=torch.float32).view(
        1, size, *with_entry((1,) * rank, axis, -1)
    )
    resized = op(identity.repeat(1, 1, *with_entry((2,) * rank, axis, 1)), **arguments)
    return (
        resized[0].movedim(axis + 1, 1).reshape(size, resized.shape[axis + 2], -1)[..., 0].numpy()
    )


def _resized(x: Array, axis: int, shares: np.ndarray) -> Array:
    size, count = shares.shape
    if np.array_equal(shares, np.eye(size).repeat(count // size, 1)):
        return jnp.repeat(x, count // size, axis)
    places = np.argsort(shares == 0, 0, kind="stable")[: (shares != 0).sum(0).max()]
    weights = np.take_along_axis(shares, places, 0)
    places = np.where(weights == 0, places[0], places)
    parts = [jnp.take(x, each, axis, mode="clip") for each in places]
    if len(parts) == 1 and (weights == 1).all():
        return parts[0]
    terms = (widened(y) * along(w, axis, x.ndim) for y, w in zip(parts, weights, strict=True))
    return functools.reduce(jnp.add, terms)


@aten("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d")
@aten("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "upsample_nearest2d")
@aten("upsample_nearest3d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d")
def resize(x: Array, op: Any, torch_arguments: Any, **_: Any) -> Array:
    y = x
    for axis in range(x.ndim - 2):
        y = _resized(y, axis + 2, _shares(op, torch_arguments, x.shape, axis))
    return y if y.dtype == x.dtype or x.dtype != np.uint8 else y.round().clip(0, 255)


def _inside(at: Array, size: int, padding_mode: int, align_corners: bool) -> Array:
    if padding_mode == _ZEROS:
        return at
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == _REFLECTION and span:
        at = low + span - jnp.abs((at - low) % (2 * span) - span)
    return jnp.where(at <= 0, 0, jnp.where(at >= size - 1, size - 1, at))


def _taps(grid: Array, size: int, mode: int, padding_mode: int, align_corners: bool) -> list[Any]:
    """The positions along one axis that each point reads, with their weights."""
    at = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    inside = functools.partial(
        _inside, size=size, padding_mode=padding_mode, align_corners=align_corners
    )
    at = at if mode == _CUBIC else inside(at)
    low = jnp.floor(at)
    t = at - low
    if mode == _NEAREST:
        taps = [(jnp.round(at), jnp.ones_like(at))]
    elif mode == _LINEAR:
        taps = [(low, 1 - t), (low + 1, t)]
    else:  # Keys's kernel, with a = -3/4
        near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
        far = [((3.75 - 0.75 * d) * d - 6) * d + 3 for d in (1 + t, 2 - t)]
        taps = [(inside(low + n), w) for n, w in enumerate((far[0], *near, far[1]), -1)]
    return [(n.astype(jnp.int32), jnp.where((n >= 0) & (n < size), w, 0)) for n, w in taps]


@aten("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", is_typed=False)
def grid_sampler(
    x: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    how, sizes = (interpolation_mode, padding_mode, align_corners), x.shape[2:]
    points = widened(grid).reshape(len(x), 1, -1, len(sizes))
    by_axis = (_taps(points[..., -1 - axis], n, *how) for axis, n in enumerate(sizes))
    flat, y = lax.collapse(x, 2), jnp.zeros((), points.dtype)
    for corner in itertools.product(*by_axis):
        places, weights = zip(*corner, strict=True)
        index = jnp.ravel_multi_index(places, sizes, mode="clip")
        y += jnp.take_along_axis(flat, index, 2, mode="clip") * math.prod(weights)
    return y.reshape(*x.shape[:2], *grid.shape[1:-1]).astype(x.dtype)
