"""Linear quantisation, and the products that work on quantised operands."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.casts import cast_to
from ipusim._operators.standard.convolution import conv
from ipusim._operators.values import Tensor, along, is_integer, normalize_axis, numpy_dtype
from ipusim.ir.errors import Error


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the tensor, for each slice or for each block, shaped to suit x."""
    parameter = jnp.asarray(parameter)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        if parameter.shape[axis] != -(-x.shape[axis] // block_size):
            raise Error(f"{parameter.shape[axis]} blocks of {block_size} do not suit {x.shape}")
        parameter = jnp.take(parameter, jnp.arange(x.shape[axis]) // block_size, axis, mode="clip")
    else:
        parameter = along(parameter, axis, x.ndim)
    return jnp.broadcast_to(parameter, x.shape)


def _saturate(x: Tensor, dtype: np.dtype) -> Tensor:
    limits = jnp.iinfo(dtype)
    return jnp.clip(x, limits.min, limits.max).astype(np.int32).astype(dtype)


@operator("QuantizeLinear")
def quantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype = numpy_dtype(output_dtype or onnx.TensorProto.UINT8)
    working = node.dtype(precision) if precision else scale.dtype
    if is_integer(working) or working.itemsize == 1:
        working = np.dtype(np.float32)
    y = x.astype(working) / _spread(scale.astype(working), x, axis, block_size)
    y, offset = y.astype(np.float32), None
    if zero_point is not None:
        dtype = zero_point.dtype
        offset = _spread(zero_point.astype(np.float32), x, axis, block_size)
    if is_integer(dtype):
        return _saturate(jnp.rint(y) if offset is None else jnp.rint(y) + offset, dtype)
    return cast_to(node, y if offset is None else y + offset, dtype, saturate)


@operator("DequantizeLinear")
def dequantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = jnp.asarray(x).astype(np.float32)
    if zero_point is not None:
        y = y - _spread(zero_point.astype(np.float32), x, axis, block_size)
    y = y * _spread(scale.astype(np.float32), x, axis, block_size)
    return y.astype(node.dtype(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = jnp.min(x, initial=0), jnp.max(x, initial=0)
    scale = jnp.where(high == low, 1, (high - low) / 255)
    zero_point = _saturate(jnp.rint(-low / scale), np.dtype(np.uint8))
    return quantize(node, x, scale, zero_point), scale, zero_point


@operator("DequantizePacked", static=["payload"])
def dequantize_packed(
    node: Node, payload: Tensor, *, format: str, shape: list[int], output_dtype: int = 1
) -> Tensor:
    """GGUF blocks are a way to store weights, so they are decoded on the host, by onnx itself."""
    from onnx.reference import ReferenceEvaluator

    node.allocate_on_host(*shape)
    decoder = ReferenceEvaluator(node.proto, opsets={"": node.opset})
    return decoder.run(None, {node.proto.input[0]: payload})[0]  # type: ignore[index]


def _centred(x: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    """`x` minus a zero point that is a scalar, a vector along `axis`, or ready to broadcast."""
    x = jnp.asarray(x).astype(np.int32 if is_integer(x.dtype) else np.float32)
    return x if zero_point is None else x - _shaped(zero_point.astype(x.dtype), x, axis)


def _shaped(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    if parameter.size == 1:
        return parameter.reshape(())
    return along(parameter, axis % x.ndim, x.ndim) if parameter.ndim == 1 else parameter


def _requantize(node: Node, total: Tensor, factor: Tensor, zero_point: Tensor) -> Tensor:
    y, offset = total.astype(np.float32) * factor, zero_point.astype(np.float32).reshape(())
    if is_integer(zero_point.dtype):
        return _saturate(jnp.rint(y) + offset, zero_point.dtype)
    return cast_to(node, y + offset, zero_point.dtype)


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Tensor:
    return jnp.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@operator("QLinearMatMul")
def quantized_matmul(node: Node, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    a_scale, b_scale, y_scale = (s.astype(np.float32) for s in (a_scale, b_scale, y_scale))
    factor = _shaped(a_scale, a, -2) * _shaped(b_scale, b, -1) / y_scale.reshape(())
    return _requantize(node, matmul_integer(a, b, a_zero, b_zero), factor, y_zero)


@operator("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None, **geometry: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **geometry)


@operator("QLinearConv")
def quantized_conv(node: Node, *operands: Tensor, **geometry: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = operands
    total = conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), *bias, **geometry)
    factor = x_scale.reshape(()) * _shaped(w_scale, total, 1) / y_scale.reshape(())
    return _requantize(node, total, factor, y_zero)
