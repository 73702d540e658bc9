"""Float8 on the host. Every cast multiplies by `2**log2_scale`."""

from typing import Any

import ml_dtypes
import numpy as np

from ipusim._graphcore.errors import BadState
from ipusim.ir.ops.numerics import LOG2_SCALES
from ipusim.popxl import dtypes

__all__ = [
    "host_fp8_mse_scale",
    "host_fp8_mse_scale_pb",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
]

_FLOAT8 = (dtypes.float8_143, dtypes.float8_152)
_FLOATS = (dtypes.float16, dtypes.float32, dtypes.float64)


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: Any = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> np.ndarray:
    """Scale, then round. What is too large becomes NaN, or else the largest value. An infinity
    is NaN either way."""
    values, dtype = _source(src, _FLOATS), _destination(dtype, _FLOAT8)
    scaled = np.ldexp(values.astype(np.float64), _checked_scale(log2_scale))
    if not nan_on_overflow:
        largest = float(ml_dtypes.finfo(dtype._device).max)
        scaled = np.where(np.isinf(values), np.nan, np.clip(scaled, -largest, largest))
    with np.errstate(all="ignore"):
        return np.asarray(scaled).astype(dtype._device).view(dtype._host)


def host_pow2scale_cast_from_fp8(src: Any, dtype: Any = None, log2_scale: int = 0) -> np.ndarray:
    """Widen to float16, float32 or float64, and scale."""
    values, dtype = _source(src, _FLOAT8), _destination(dtype, _FLOATS)
    wide = values.view(dtypes.dtype.as_dtype(values)._device).astype(np.float64)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(wide, _checked_scale(log2_scale))).astype(dtype._host)


def host_fp8_mse_scale(src: Any, dtype: Any = None) -> tuple[float, int]:
    """The least mean squared error of a cast to float8, estimated from a histogram of exponents,
    and the `log2_scale` for that cast. Of scales that tie, the middle one is chosen."""
    values = _source(src, _FLOATS[:2]).astype(np.float64).ravel()
    error, scale = _best_scale(values, _destination(dtype, _FLOAT8)._device, np)
    return float(error), int(scale)


def _best_scale(values: Any, dtype: np.dtype, xp: Any) -> tuple[Any, Any]:
    """For NumPy or `jax.numpy`. Sizes are in units of their bin, so that float32 holds them."""
    info, exponents = ml_dtypes.finfo(dtype), np.arange(-149, 128)
    is_counted = xp.isfinite(values) & (values != 0)
    fractions, powers = xp.frexp(xp.where(is_counted, xp.abs(values), 1))
    bins, length = powers + 148, {"minlength" if xp is np else "length": len(exponents)}
    counts = xp.bincount(bins, is_counted.astype(values.dtype), **length)
    squares = xp.bincount(bins, is_counted * (2 * fractions) ** 2, **length)
    sizes = xp.sqrt(squares / xp.maximum(counts, 1))
    top = xp.max(xp.where(counts > 0, exponents, -149))
    weights = counts * xp.exp2(2.0 * xp.minimum(exponents - top, 0))

    scales = np.arange(31, -32, -1)
    shifts = np.clip(exponents + scales[:, None], -60, 60)
    spacing = 2.0 ** (np.maximum(info.minexp - shifts, 0) - info.nmant)
    least = 4.0**-info.nmant / 12  # of a number that is neither subnormal nor too large
    rounding = xp.minimum(spacing.clip(max=8) ** 2 / 12 - least, sizes**2 - least)
    clipping = xp.maximum(sizes - float(info.max) * 2.0**-shifts, 0) ** 2
    excess = ((rounding + clipping) * weights).sum(1)
    total = (excess.min() + least * weights.sum()) * xp.exp2(2.0 * top)
    ties = xp.cumsum(excess == excess.min())
    return total / max(values.size, 1), xp.asarray(scales)[xp.argmax(ties > ties[-1] // 2)]


def host_fp8_mse_scale_pb(src: Any, dtype: Any = None) -> int:
    """The scale that `host_fp8_mse_scale` chooses."""
    return host_fp8_mse_scale(src, dtype)[1]


def _source(src: Any, allowed: tuple[dtypes.dtype, ...]) -> np.ndarray:
    values = np.asarray(src.detach() if hasattr(src, "detach") else src)
    if dtypes._BY_NUMPY.get(values.dtype) not in allowed:
        raise BadState(f"The source has the unsupported type {values.dtype}. Use one of {allowed}.")
    return values


def _destination(dtype: Any, allowed: tuple[dtypes.dtype, ...]) -> dtypes.dtype:
    for each in allowed:
        if dtype is each or (isinstance(dtype, type | np.dtype) and each._host == dtype):
            return each
    raise BadState(f"The destination has the unsupported type {dtype}. Use one of {allowed}.")


def _checked_scale(log2_scale: int) -> int:
    if log2_scale not in LOG2_SCALES:
        raise BadState(f"log2_scale is an integer from -32 to 31, not {log2_scale!r}.")
    return int(log2_scale)
