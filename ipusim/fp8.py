"""The IPU's two 8-bit float formats, with their power-of-two scale.

Every function multiplies by `2**log2_scale`, so a round trip takes opposite signs. The scale is
an integer from -32 to 31, and may be traced. They all work in plain JAX too.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.errors import Error, suggest
from ipusim.ir.ops.numerics import FP8_FORMATS, LOG2_SCALES
from ipusim.lowering.xla import compat
from ipusim.lowering.xla.marking import as_op
from ipusim.lowering.xla.numerics.rounding import within_range
from ipusim.lowering.xla.numerics.rules import pow2_scale

__all__ = ["cast_from", "cast_to", "conv", "float8_143", "float8_152", "matmul"]

float8_143 = FP8_FORMATS["143"]
float8_152 = FP8_FORMATS["152"]


def cast_to(x: Any, dtype: Any, log2_scale: Any = 0, overflow: str = "saturate") -> Array:
    """Scale, then round to "143" or "152". What is too large saturates, or becomes "nan"."""
    dtype = _format(dtype)
    if overflow not in ("saturate", "nan"):
        raise Error(f"Unknown overflow {overflow!r}. {suggest(overflow, ['saturate', 'nan'])}")
    scaled = jnp.asarray(x).astype(np.float32) * _factor(log2_scale)
    return within_range(scaled, dtype, overflow, keep_infinity=False).astype(dtype)


def cast_from(x: Any, dtype: Any = np.float16, log2_scale: Any = 0) -> Array:
    """Widen an FP8 array to float16 or float32, and scale it."""
    if np.dtype(dtype) not in (np.float16, np.float32):
        raise Error(f"FP8 widens to float16 or float32, not to {np.dtype(dtype)}.")
    return _scaled(_operand(x, "x").astype(np.float32), log2_scale, dtype)


def matmul(lhs: Any, rhs: Any, log2_scale: Any = 0) -> Array:
    """The scaled float16 `lhs @ rhs`. To undo the operands' scales, give minus their sum."""
    lhs, rhs = _operand(lhs, "lhs"), _operand(rhs, "rhs")
    if not (lhs.ndim and rhs.ndim) or lhs.shape[-1] != rhs.shape[max(rhs.ndim - 2, 0)]:
        raise Error(f"fp8.matmul cannot multiply the shapes {lhs.shape} and {rhs.shape}.")
    if rhs.ndim > 2 and lhs.ndim > 1:
        groups = np.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
        lhs, rhs = (jnp.broadcast_to(x, groups + x.shape[-2:]) for x in (lhs, rhs))
    batch = tuple(range(min(lhs.ndim, rhs.ndim) - 2))
    axes = (((lhs.ndim - 1,), (max(rhs.ndim - 2, 0),)), (batch, batch))
    product = lax.dot_general(lhs, rhs, axes, preferred_element_type=np.float32)
    return _scaled(product, log2_scale, np.float16)


def conv(
    lhs: Any,
    rhs: Any,
    log2_scale: Any = 0,
    *,
    window_strides: Sequence[int] | None = None,
    padding: Any = "VALID",
    **geometry: Any,
) -> Array:
    """The scaled float16 convolution. The keywords are those of `lax.conv_general_dilated`."""
    lhs, rhs = _operand(lhs, "lhs"), _operand(rhs, "rhs")
    strides = (1,) * (lhs.ndim - 2) if window_strides is None else window_strides

    def convolve(x: Array, kernel: Array) -> list[Array]:
        x, kernel = x.astype(np.float32), kernel.astype(np.float32)
        return [lax.conv_general_dilated(x, kernel, strides, padding, **geometry)]

    # lax refuses operands of two formats, so the op is marked by hand, with lax's own geometry.
    equations = jax.make_jaxpr(convolve)(lhs, rhs).eqns
    (params,) = (e.params for e in equations if e.primitive is lax.conv_general_dilated_p)
    (product,) = as_op(
        "conv",
        convolve,
        [lhs, rhs],
        **params["dimension_numbers"]._asdict(),
        strides=params["window_strides"],
        padding=params["padding"],
        lhs_dilation=params["lhs_dilation"],
        rhs_dilation=params["rhs_dilation"],
        feature_groups=params["feature_group_count"],
        batch_groups=params["batch_group_count"],
        dtype=np.dtype(np.float32),
    )
    return _scaled(product, log2_scale, np.float16)


def _scaled(x: Array, log2_scale: Any, dtype: Any) -> Array:
    return (x * _factor(log2_scale)).astype(dtype)


def _format(dtype: Any) -> np.dtype:
    for name, known in FP8_FORMATS.items():
        if str(dtype) in (name, f"float8_{name}", known.name):
            return known
        if not isinstance(dtype, str | int) and known == dtype:
            return known
    raise Error(f'The FP8 formats are "143" and "152", not {dtype!r}.')


def _operand(x: Any, name: str) -> Array:
    x = jnp.asarray(x)
    if x.dtype not in FP8_FORMATS.values():
        raise Error(f"{name} must be FP8, not {x.dtype}. Convert it with ipusim.fp8.cast_to.")
    return x


def _factor(log2_scale: Any) -> Any:
    traced = compat.is_tracer(log2_scale)
    scale = log2_scale if traced else np.asarray(log2_scale)
    if scale.shape or scale.dtype.kind not in "iu":
        raise Error(f"log2_scale must be one integer, not {scale.dtype}{list(scale.shape)}.")
    if traced:
        return as_op("pow2_scale", _pow2_scale, [scale.astype(np.int32)])[0]
    if int(scale) not in LOG2_SCALES:
        raise Error(
            f"The FP8 log2_scale {scale} is out of range. Keep it between {LOG2_SCALES[0]} and "
            f"{LOG2_SCALES[-1]}."
        )
    return np.float32(2.0 ** int(scale))


def _pow2_scale(log2_scale: Array) -> list[Array]:
    return [pow2_scale(log2_scale)]
