"""Scaled dot-product attention: ONNX's operator, and the pieces that `rewrites` makes of others."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.reductions import softmax
from ipusim._operators.values import Tensor, normalize_axis, widened
from ipusim.ir.errors import Error

PRIVATE_DOMAIN = "ipusim"


@operator("Attention")
def attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    key_counts: Tensor = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    heads_are_packed = q.ndim == 3
    if heads_are_packed:
        q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    batch, heads, queries, width = q.shape
    if heads % k.shape[1]:
        raise Error(f"{heads} query heads do not share {k.shape[1]} key heads evenly")
    offset: Tensor = 0
    if past_key is not None:
        offset = past_key.shape[2]
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)
    elif key_counts is not None:
        offset = key_counts.reshape(batch, 1, 1, 1) - queries
    groups, keys = k.shape[1:3]

    # The query heads that share a key head are stacked, so that keys and values are not copied.
    grouped = (batch, groups, heads // groups * queries)
    scores = jnp.einsum(
        "bgqd,bgkd->bgqk", q.reshape(*grouped, width), k, preferred_element_type=widened(q).dtype
    ).reshape(batch, heads, queries, keys)
    scores = scores * (1 / math.sqrt(width) if scale is None else scale)
    capped = softcap * jnp.tanh(scores / softcap) if softcap else scores

    distance = jnp.arange(keys) - (jnp.arange(queries)[:, None] + offset)
    conditions = []
    if is_causal or right_window_size >= 0:
        conditions.append(distance <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        conditions.append(distance >= -left_window_size)
    if key_counts is not None:
        conditions.append(jnp.arange(keys) < key_counts.reshape(batch, 1, 1, 1))
    biased = capped if mask is None else capped + _bias(mask, capped)
    for visible in conditions:
        biased = jnp.where(visible, biased, -np.inf)

    weights, sums = _weights_and_sums(biased)
    if v.dtype != weights.dtype:  # it is the probabilities that ONNX rounds
        weights, sums = weights / sums, jnp.ones_like(sums)
    y = jnp.matmul(
        weights.astype(v.dtype).reshape(*grouped, keys), v, preferred_element_type=sums.dtype
    )
    y = (y.reshape(batch, heads, queries, v.shape[-1]) / sums).astype(q.dtype)
    if heads_are_packed:
        y = y.swapaxes(1, 2).reshape(batch, queries, -1)
    return y, k, v, (scores, capped, biased, weights / sums)[qk_matmul_output_mode].astype(q.dtype)


def _heads(x: Tensor, count: int) -> Tensor:
    if count < 1:
        raise Error("inputs with three dimensions need q_num_heads and kv_num_heads")
    return jnp.reshape(x, (*x.shape[:2], count, x.shape[2] // count)).swapaxes(1, 2)


def _bias(mask: Tensor, scores: Tensor) -> Tensor:
    bias = jnp.where(mask, 0, -np.inf) if mask.dtype == np.bool_ else jnp.asarray(mask)
    missing = [(0, 0)] * (mask.ndim - 1) + [(0, scores.shape[-1] - mask.shape[-1])]
    bias = jnp.pad(bias.astype(scores.dtype), missing, constant_values=-np.inf)
    return jnp.broadcast_to(bias, scores.shape)


def _weights_and_sums(scores: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax before its division. A row that may attend to nothing gets zeros, not NaN."""
    peak = lax.stop_gradient(scores.max(-1, keepdims=True))
    empty = peak == -np.inf
    weights = jnp.exp(scores - jnp.where(empty, 0, peak))
    return weights, jnp.where(empty, 1, weights.sum(-1, keepdims=True))


@operator("ScaledMatMul", domain=PRIVATE_DOMAIN)
def scaled_matmul(node: Node, a: Tensor, b: Tensor, factor: Tensor, *, divides: int) -> Tensor:
    return jnp.matmul(a / factor if divides else a * factor, b)


@operator("UnnormalizedSoftmax", domain=PRIVATE_DOMAIN)
def unnormalized_softmax(
    node: Node, x: Tensor, *, opset: int, axis: int | None = None
) -> tuple[Tensor, Tensor]:
    """Weights and their row sums; where that would not be safe, a whole softmax and None."""
    axis = (-1 if opset >= 13 else 1) if axis is None else axis
    if x.dtype != np.float32 or not x.size or normalize_axis(axis, x.ndim) != x.ndim - 1:
        return softmax(x, axis, opset), None
    weights = jnp.exp(x - jnp.max(x, -1, keepdims=True))
    return weights, weights.sum(-1, keepdims=True)


@operator("NormalizedMatMul", domain=PRIVATE_DOMAIN)
def normalized_matmul(node: Node, weights: Tensor, v: Tensor, sums: Tensor = None) -> Tensor:
    y = jnp.matmul(weights, v)
    return y if sums is None else y / (sums[..., 0] if v.ndim == 1 else sums)
