"""Conversions between element types."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
from jax import lax

from ipusim._operators import overflow
from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, device_dtype, is_integer, numpy_dtype, widened
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float


@operator("Cast", folds=True)
def cast(node: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast_to(node, x, numpy_dtype(to), saturate, round_mode)


@operator("CastLike", narrows=False)
def cast_like(node: Node, x: Tensor, like: Tensor, **attributes: Tensor) -> Tensor:
    # Only the type of `like` matters, so a constant stays one even when `like` is data.
    to = onnx.helper.np_dtype_to_tensor_dtype(node.evaluator.declared_types.of(like))
    call = onnx.helper.make_node(
        "Cast", node.proto.input[:1], node.proto.output, node.proto.name, to=to, **attributes
    )
    return node.evaluator.apply(call, [x], node.frame)[0]


@operator("BitCast")
def bit_cast(node: Node, x: Tensor, *, to: int) -> Tensor:
    dtype = numpy_dtype(to)
    declared = node.evaluator.declared_types.of(x)
    if dtype != device_dtype(dtype) or declared != x.dtype:
        raise Error("an IPU has no 64-bit types whose bits could be reinterpreted")
    if dtype.itemsize != x.dtype.itemsize:
        raise Error(f"{x.dtype} and {dtype} differ in width")
    if np.bool_ in (dtype, x.dtype):
        return jnp.asarray(x).astype(dtype)
    return lax.bitcast_convert_type(x, dtype)


def cast_to(
    node: Node, x: Tensor, declared: np.dtype, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    xp = node.xp
    dtype = declared if xp is np else device_dtype(declared)
    if x.dtype == dtype:
        # Declared types go by identity, so a change that only they see needs a new tensor.
        return x if xp is np or node.evaluator.declared_types.of(x) == declared else jnp.copy(x)
    x = xp.asarray(x)
    if _is_tiny(x.dtype):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int32)
    if dtype != declared and is_integer(dtype) and node.can_require(x):
        if is_float(x.dtype):
            low, high, wide = np.iinfo(dtype).min - 1.0, np.iinfo(dtype).max + 1.0, widened(x)
            node.require(~((wide >= high) | (wide < low)), overflow.PROBLEM)
        elif not np.can_cast(x.dtype, dtype):
            node.require((x.astype(dtype) < 0) == (x < 0), overflow.PROBLEM)
    if not _is_tiny(dtype):
        return x.astype(dtype)
    if is_integer(dtype):
        if is_float(x.dtype):  # out of range is undefined, and zero in ONNX's reference
            x = xp.where((x > jnp.iinfo(dtype).min - 1) & (x < jnp.iinfo(dtype).max + 1), x, 0)
        return x.astype(np.int32).astype(dtype)
    x = x.astype(np.float32)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _to_power_of_two(node, x, saturate, round_mode)
    if saturate or jnp.finfo(dtype).bits < 8:
        largest = float(jnp.finfo(dtype).max)
        x = xp.clip(x, -largest, largest)
    return x.astype(dtype)


def _is_tiny(dtype: np.dtype) -> bool:
    """The 8-bit floats and the sub-byte types, which are for storage and not for arithmetic."""
    return dtype.itemsize == 1 and dtype not in (np.bool_, np.int8, np.uint8)


def _to_power_of_two(node: Node, x: Tensor, saturate: int, round_mode: str) -> Tensor:
    """Float8e8m0 is the exponent field of a float32."""
    xp = node.xp
    carry = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[round_mode]
    magnitude = x.view(np.uint32) & np.uint32(2**31 - 1)
    exponent = (magnitude + np.uint32(carry)) >> 23
    if saturate:
        exponent = xp.minimum(exponent, 254)
    else:
        exponent = xp.where(magnitude < 2**22, 255, xp.minimum(exponent, 255))
    return xp.where(xp.isnan(x), 255, exponent).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
