"""Matrix products, and the float8 casts. Every float8 op multiplies by `2**log2_scale`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

import ipusim.fp8 as fp8
from ipusim._graphcore.errors import BadType, BadValue
from ipusim.popxl import dtypes
from ipusim.popxl._checks import check_one_dtype, check_operands
from ipusim.popxl._kernels import compute
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.context import op_settings

_PARTIALS = {dtypes.float32: "float32", dtypes.float16: "float16"}


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """`np.matmul`."""
    check_operands("MatMul", [lhs, rhs])
    if lhs.dtype._is_float8 or rhs.dtype._is_float8:
        raise BadType("matmul does not take float8. Use ops.matmul_pow2scaled.")
    check_one_dtype("MatMul", lhs, rhs)
    dtype, partials = dtypes.dtype.as_dtype(output_type or lhs.dtype), partials_name(partials_type)
    with op_settings(available_memory_proportion=available_memory_proportion, partials=partials):
        return compute("MatMul", _product, lhs, rhs, dtype=dtype._device, result_dtypes=[dtype])


def _product(lhs: Array, rhs: Array, dtype: Any) -> Array:
    wider = jnp.promote_types(lhs.dtype, dtype) if dtype.kind == lhs.dtype.kind else lhs.dtype
    return jnp.matmul(lhs, rhs, preferred_element_type=wider).astype(dtype)


def partials_name(partials_type: Any) -> str | None:
    known = dtypes.dtype.as_dtype(partials_type) if partials_type is not None else None
    if known is not None and known not in _PARTIALS:
        raise BadValue(f"Partials are float32 or float16, not {partials_type}.")
    return None if known is None else _PARTIALS[known]


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """The scaled float16 product of float8 operands."""
    check_float8("MatMul", log2_scale, lhs, rhs)
    with op_settings(available_memory_proportion=available_memory_proportion, partials="float16"):
        return compute("MatMul", fp8.matmul, lhs, rhs, log2_scale)


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Scale, then round. What is too large saturates."""
    check_float8("Pow2ScaleThenCast", log2_scale)
    check_operands("Pow2ScaleThenCast", [t])
    if not dtypes.dtype.as_dtype(data_type)._is_float8:
        raise BadType(f"The data_type must be float8_143 or float8_152, not {data_type}.")
    if t.dtype not in _PARTIALS:
        raise BadType(f"Only float16 and float32 are cast to float8, not {t}.")
    dtype = dtypes.dtype.as_dtype(data_type)._device
    return compute("Pow2ScaleThenCast", fp8.cast_to, t, dtype=dtype, log2_scale=log2_scale)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Widen to float16 or float32, then scale."""
    check_float8("CastThenPow2Scale", log2_scale, t)
    if dtypes.dtype.as_dtype(data_type) not in _PARTIALS:
        raise BadType(f"The data_type must be float16 or float32, not {data_type}.")
    dtype = dtypes.dtype.as_dtype(data_type)._device
    return compute("CastThenPow2Scale", fp8.cast_from, t, dtype=dtype, log2_scale=log2_scale)


def check_float8(op: str, log2_scale: Tensor, *operands: Tensor) -> None:
    check_operands(op, [*operands, log2_scale])
    for x in operands:
        if not x.dtype._is_float8:
            raise BadType(f"{op} with a log2_scale takes float8 operands, not {x}.")
    if log2_scale.shape:
        raise BadValue(f"log2_scale must be a scalar, but is {log2_scale}.")
    if log2_scale.dtype is not dtypes.int32:
        raise BadType(f"log2_scale must be of the dtype int32, but is {log2_scale}.")
