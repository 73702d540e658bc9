"""Resizing, an axis at a time. Where each output reads, and with what weight, is found in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, along, ints, normalize_axis, widened
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

_TIE = 1e-6  # ONNX Runtime takes a place this close to the middle of two pixels for a tie

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
    # Graphcore's own. Its scales are float32, so a place within their rounding of 5 is 5.
    "pytorch": lambda places: np.floor(places * (1 + 2**-23)),
}


@operator("Upsample", "Resize", static=["scales"])
def upsample(
    node: Node,
    x: Tensor,
    scales: Any = None,
    *,
    mode: str = "nearest",
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Tensor:
    scales = np.array((1, 1, height_scale, width_scale) if scales is None else scales, np.float32)
    mode = "linear" if mode == "bilinear" else mode
    return resize(
        node,
        x,
        scales=scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )


@operator("Resize", since=11, static=["roi", "scales", "sizes"])
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor = None,
    scales: Tensor = None,
    sizes: Tensor = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    as_graphcore: int = 0,
) -> Tensor:
    """`as_graphcore` is no attribute of ONNX's: the scales then count, and not the new lengths."""
    axes = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    factors, lengths = _plan([x.shape[a] for a in axes], scales, sizes, keep_aspect_ratio_policy)
    node.allocate(lengths)
    as_pytorch = mode == "nearest" and nearest_mode == "pytorch"
    if as_pytorch:
        coordinate_transformation_mode = "asymmetric"
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    keeps_shape = lengths == [x.shape[axis] for axis in axes]
    if mode == "nearest" and keeps_shape and not crops and not as_graphcore:
        return x  # as in ONNX Runtime, even if a scale is not quite 1
    regions = roi.astype(float).reshape(2, -1).T if crops else [(0.0, 1.0)] * len(axes)
    y = jnp.asarray(
        x if mode == "nearest" else widened(x) if is_float(x.dtype) else x.astype(float)
    )
    outside = []
    for axis, scale, length, region in zip(axes, factors, lengths, regions, strict=True):
        size = x.shape[axis]
        if length == size and (scale == 1 or as_pytorch) and tuple(region) == (0, 1):
            continue
        node.allocate_on_host(length, 4 * math.ceil(max(1, 1 / scale)) if antialias else 4)
        # The last bit decides which pixel is nearest, and ONNX Runtime works in float32.
        real = np.float32 if mode == "nearest" and not as_pytorch else np.float64
        places = _source_places(coordinate_transformation_mode, size, length, real(scale), *region)
        if as_graphcore and (extent := np.float32(size) * np.float32(scale)) > 1:
            if coordinate_transformation_mode == "align_corners":
                places = np.arange(length, dtype=real) * (size - 1) / real(extent - 1)
            elif coordinate_transformation_mode == "pytorch_half_pixel":
                places = _source_places("half_pixel", size, length, real(scale), *region)
        if mode == "nearest":
            rounding = nearest_mode
            if rounding == "simple":  # ONNX Runtime's name for what it does before opset 11
                rounding = "ceil" if scale < 1 else "floor"
            y = _pick(y, _ROUNDINGS[rounding](places).clip(0, size - 1).astype(np.int32), axis)
        else:
            stretch = min(scale, 1.0) if antialias else 1.0
            sources, weights = _taps(mode, places, size, stretch, cubic_coeff_a, exclude_outside)
            y = _blend(y, sources, weights.astype(y.dtype), axis)
        if crops:
            outside.append(along((places < 0) | (places > size - 1), axis, x.ndim))
    for mask in outside:
        y = jnp.where(mask, jnp.asarray(extrapolation_value).astype(y.dtype), y)
    if not is_float(x.dtype) and mode != "nearest":
        y = jnp.clip(jnp.rint(y), jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return y.astype(x.dtype)


def _plan(
    old: list[int], scales: Tensor, sizes: Tensor, policy: str
) -> tuple[list[float], list[int]]:
    """The scale and the new length of each resized axis."""
    if sizes is not None and sizes.size:
        new = ints(sizes)
        factors = [after / before for after, before in zip(new, old, strict=True)]
        if policy == "stretch":
            return factors, new
        common = {"not_larger": min, "not_smaller": max}[policy](factors)
        return [common] * len(old), [int(common * size + 0.5) for size in old]
    if scales is None or scales.size != len(old) or not (scales > 0).all():
        raise Error(f"it needs {len(old)} sizes or positive scales")
    # The product is rounded to float32 first, so that 10 * 0.7 is 7.
    return scales.tolist(), ints(np.floor(scales.astype(np.float32) * np.array(old, np.float32)))


def _source_places(
    mode: str, size: int, length: int, scale: np.floating, start: Any, end: Any
) -> np.ndarray:
    """Where in the input each output element lies, in the type of `scale`."""
    real = scale.dtype.type
    index, start, end = np.arange(length, dtype=real), real(start), real(end)
    match mode:
        case "asymmetric":
            return index / scale
        case "half_pixel":
            return (index + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (index + 0.5) / scale - 0.5 if length > 1 else index
        case "half_pixel_symmetric":
            offset = real(size / 2) * (real(1) - real(length) / (scale * real(size)))
            return (offset + (index.astype(float) + 0.5) / scale - 0.5).astype(real)
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "align_corners":
            return index * (size - 1) / (length - 1) if length > 1 else index
        case "tf_crop_and_resize":
            last = real(size - 1)
            if length == 1:
                return index + (start + end) * last / 2
            return start * last + index * (end - start) * last / (length - 1)
    raise Error(f"{mode!r} is not a coordinate_transformation_mode")


def cubic_weight(distance: Tensor, a: float, xp: Any = np) -> Tensor:
    """Keys' cubic convolution kernel."""
    d = xp.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return xp.where(d <= 1, near, xp.where(d < 2, far, 0))


def _taps(
    mode: str, places: np.ndarray, size: int, stretch: float, a: float, exclude_outside: int
) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights, of shape (outputs, taps). A `stretch` below 1 widens the filter."""
    reach = math.ceil({"linear": 1, "cubic": 2}[mode] / stretch)
    sources = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    distance = (sources - places[:, None]) * stretch
    weights = (1 - np.abs(distance)).clip(min=0) if mode == "linear" else cubic_weight(distance, a)
    if exclude_outside:
        weights = np.where((sources >= 0) & (sources < size), weights, 0)
    total = weights.sum(1, keepdims=True)
    return sources.clip(0, size - 1).astype(np.int32), weights / np.where(total == 0, 1, total)


def _pick(x: Tensor, sources: np.ndarray, axis: int) -> Tensor:
    times = len(sources) // x.shape[axis]
    if np.array_equal(sources, np.arange(x.shape[axis]).repeat(times)):
        return jnp.repeat(x, times, axis)
    return jnp.take(x, sources, axis, mode="clip")


def _blend(x: Tensor, sources: np.ndarray, weights: np.ndarray, axis: int) -> Tensor:
    if sources.shape[1] > 4:
        taps = jnp.take(x, sources, axis, mode="clip")
        return (taps * weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))).sum(axis + 1)
    first, *rest = (
        jnp.take(x, index, axis, mode="clip") * along(weight, axis, x.ndim)
        for index, weight in zip(sources.T, weights.T, strict=True)
    )
    return sum(rest, first)
