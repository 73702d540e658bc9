"""Matrix products, convolutions and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipusim._operators.evaluator import call_operator
from ipusim._operators.values import is_integer, widened
from ipusim._torch.aten.random import dropout
from ipusim._torch.aten.registry import aten


@aten("matmul", "mm", "bmm", "mv", "dot", promotes=True)
def matmul(
    x: Array, other: Any = None, mat2: Any = None, vec: Any = None, tensor: Any = None
) -> Array:
    return jnp.matmul(x, next(each for each in (other, mat2, vec, tensor) if each is not None))


@aten("linear", promotes=True)
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return y if bias is None else y + bias


@aten("addmm", promotes=True)
def addmm(x: Array, mat1: Array, mat2: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    if is_integer(x.dtype):
        beta, alpha = int(beta), int(alpha)
    product = mat1 @ mat2 if alpha == 1 else (mat1 @ mat2) * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@aten("baddbmm", promotes=True)
def baddbmm(x: Array, batch1: Array, batch2: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    return addmm(x, batch1, batch2, beta, alpha)


@aten("einsum")
def einsum(x: str, tensors: Sequence[Array], path: Any = None) -> Array:
    return jnp.einsum(x.replace(" ", ""), *tensors)


@aten("bilinear", promotes=True)
def bilinear(x: Array, input2: Array, weight: Array, bias: Array | None = None) -> Array:
    y = jnp.einsum("...i,oij,...j->...o", x, weight, input2)
    return y if bias is None else y + bias


@aten("convolution", "_convolution", promotes=True)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    def each_axis(sizes: Sequence[int]) -> list[int]:
        return list(sizes) * ((x.ndim - 2) // len(sizes))

    geometry = {"strides": each_axis(stride), "dilations": each_axis(dilation), "group": groups}
    if transposed:
        geometry["output_padding"] = each_axis(output_padding)
    operands = (x, weight) if bias is None else (x, weight, bias)
    kind = "ConvTranspose" if transposed else "Conv"
    return call_operator(kind, *operands, pads=each_axis(padding) * 2, **geometry)  # type: ignore[arg-type]


@aten("scaled_dot_product_attention")
def attention(
    x: Array,
    key: Array,
    value: Array,
    draw: Callable[[], Array],
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if enable_gqa:
        key, value = (jnp.repeat(y, x.shape[-3] // y.shape[-3], -3) for y in (key, value))
    factor = 1 / math.sqrt(x.shape[-1]) if scale is None else scale
    scores = jnp.matmul(x * factor, key.astype(x.dtype).swapaxes(-1, -2))
    sees_any = None
    if is_causal:
        scores += jnp.where(jnp.tri(x.shape[-2], key.shape[-2], dtype=bool), 0, -jnp.inf).astype(
            x.dtype
        )
    if attn_mask is not None:
        bias = jnp.where(attn_mask, 0, -jnp.inf) if attn_mask.dtype == bool else attn_mask
        # A row that is wholly masked gives zeros, and no NaN.
        sees_any = (bias > -jnp.inf).any(-1, keepdims=True)
        scores += jnp.where(sees_any, bias, 0).astype(x.dtype)
    weights = dropout(jax.nn.softmax(widened(scores)).astype(x.dtype), dropout_p, True, draw)
    y = jnp.matmul(weights, value.astype(x.dtype))
    return y if sees_any is None else y * sees_any.astype(y.dtype)


@aten("addbmm", promotes=True)
def addbmm(x: Array, batch1: Array, batch2: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    rows = batch1.swapaxes(0, 1).reshape(batch1.shape[1], len(batch1) * batch1.shape[2])
    return addmm(x, rows, batch2.reshape(rows.shape[1], batch2.shape[2]), beta, alpha)
