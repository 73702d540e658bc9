"""Operators on 8-bit tensors, each fused with the conversions around it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._operators.microsoft.attention import self_attention
from ipusim._operators.microsoft.domain import PORTABLE, microsoft, refuse
from ipusim._operators.microsoft.fusions import plus
from ipusim._operators.microsoft.normalization import embed_norm
from ipusim._operators.node import Node
from ipusim._operators.standard.elementwise import leaky_relu
from ipusim._operators.standard.pooling import average_pool, global_pool
from ipusim._operators.standard.quantization import (
    dequantize,
    matmul_integer,
    quantize,
    quantize_dynamically,
)
from ipusim._operators.standard.reductions import softmax
from ipusim._operators.values import Tensor

microsoft("QuantizeLinear")(quantize)
microsoft("DequantizeLinear")(dequantize)


@microsoft("MatMulIntegerToFloat")
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor = None,
    b_zero: Tensor = None,
    bias: Tensor = None,
) -> Tensor:
    total = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    return plus((total * (a_scale * b_scale)).astype(a_scale.dtype), bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node, a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor = None, bias: Tensor = None
) -> Tensor:
    levels, a_scale, a_zero = quantize_dynamically(node, a)
    return matmul_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@microsoft("QGemm")
def quantized_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor = None,
    y_scale: Tensor = None,
    y_zero: Tensor = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = plus(matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero), c)
    y = total.astype(np.float32) * (alpha * a_scale * b_scale)
    return y if y_scale is None else _quantized(node, y, y_scale, y_zero, a)


@microsoft("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor = None,
    x_zero: Tensor = None,
    weight_zero: Tensor = None,
    past: Tensor = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    projected = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(projected, mask, past, **attributes)


@microsoft("QEmbedLayerNormalization")
def quantized_embed_norm(
    node: Node, ids: Tensor, segment_ids: Tensor, *operands: Tensor, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    levels, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]
    tables = [
        None if x is None else dequantize(node, x, scale, zero)
        for x, scale, zero in zip(levels, scales, zeros, strict=True)
    ]
    return embed_norm(node, ids, segment_ids, *tables, mask=mask, epsilon=epsilon)[:2]  # type: ignore[misc]


def _quantized(node: Node, y: Tensor, scale: Tensor, zero: Tensor, like: Tensor) -> Tensor:
    return quantize(node, y, scale, np.zeros((), like.dtype) if zero is None else zero)


def _floats(node: Node, operands: tuple[Tensor, ...]) -> list[Tensor]:
    """Each tensor is followed by its scale and its zero point."""
    return [dequantize(node, *operands[at : at + 3]) for at in range(0, len(operands), 3)]


def _in_floats(op_type: str, arity: int, function: Callable[..., Tensor]) -> None:
    """Registers `function(node, *floats, **attributes)`. The result's scale and zero come last."""

    @microsoft(op_type)
    def run(node: Node, *operands: Tensor, channels_last: int = 0, **attributes: Any) -> Tensor:
        refuse(PORTABLE, channels_last=channels_last)
        y = function(node, *_floats(node, operands[: 3 * arity]), **attributes)
        scale, zero, *_ = *operands[3 * arity :], None
        return _quantized(node, y, scale, zero, operands[0])


_in_floats("QLinearAdd", 2, lambda node, a, b: a + b)
_in_floats("QLinearMul", 2, lambda node, a, b: a * b)
_in_floats("QLinearSigmoid", 1, lambda node, x: jax.nn.sigmoid(x))
_in_floats("QLinearLeakyRelu", 1, lambda node, x, alpha=0.01: leaky_relu(x, alpha))
_in_floats("QLinearSoftmax", 1, lambda node, x, opset, axis=-1: softmax(x, axis, opset))
_in_floats("QLinearAveragePool", 1, average_pool)
_in_floats("QLinearGlobalAveragePool", 1, global_pool)


@microsoft("QLinearConcat")
def quantized_concat(
    node: Node, scale: Tensor, zero: Tensor, *operands: Tensor, axis: int
) -> Tensor:
    return quantize(node, jnp.concatenate(_floats(node, operands), axis), scale, zero)


@microsoft("QLinearWhere")
def quantized_where(node: Node, condition: Tensor, *operands: Tensor) -> Tensor:
    a, b = _floats(node, operands[:6])
    return quantize(node, jnp.where(condition, a, b), *operands[6:])
