"""Scaled dot-product attention: its pieces, ONNX's operator, and rotary embedding."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.indexing import gather
from ipusim._operators.values import Tensor, widened
from ipusim.ir.errors import Error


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
        q, k, v = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    batch, _, queries, _ = q.shape
    offset: Tensor = 0
    if past_key is not None:
        offset = past_key.shape[2]
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)
    elif key_counts is not None:
        offset = key_counts.reshape(batch, 1, 1, 1) - queries
    keys = k.shape[2]

    scores = scaled_scores(q, k, scale)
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
    y = (attended(weights, v) / sums).astype(q.dtype)
    if heads_are_packed:
        y = joined_heads(y)
    return y, k, v, (scores, capped, biased, weights / sums)[qk_matmul_output_mode].astype(q.dtype)


def split_heads(x: Tensor, count: int) -> Tensor:
    """From [batch, tokens, hidden] to [batch, heads, tokens, width]."""
    if count < 1:
        raise Error("an input with three dimensions needs the attribute that counts its heads")
    return jnp.reshape(x, (*x.shape[:2], count, x.shape[2] // count)).swapaxes(1, 2)


def joined_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * width)


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """[batch, heads, queries, keys], in at least float32."""
    scores = jnp.einsum(
        "bgqd,bgkd->bgqk", _grouped(q, k), k, preferred_element_type=widened(q).dtype
    ).reshape(*q.shape[:3], k.shape[2])
    return scores * (1 / math.sqrt(q.shape[3]) if scale is None else scale)


def attended(weights: Tensor, v: Tensor) -> Tensor:
    """The weighted sums of the values, in the type of the weights."""
    y = jnp.matmul(_grouped(weights.astype(v.dtype), v), v, preferred_element_type=weights.dtype)
    return y.reshape(*weights.shape[:3], v.shape[3])


def _grouped(x: Tensor, shared: Tensor) -> Tensor:
    """Stacks the query heads that share a key head, so that keys and values are not copied."""
    (batch, heads, queries, width), groups = x.shape, shared.shape[1]
    if heads % groups:
        raise Error(f"{heads} query heads do not share {groups} key heads evenly")
    return x.reshape(batch, groups, heads // groups * queries, width)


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


@operator("RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads) if x.ndim == 3 else jnp.asarray(x)
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    if position_ids is not None:
        cos, sin = gather(node, cos, position_ids), gather(node, sin, position_ids)
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    pair_axis, pairs = (4, (half, 2)) if interleaved else (3, (2, half))
    a, b = jnp.unstack(heads[..., : 2 * half].reshape(*heads.shape[:3], *pairs), axis=pair_axis)
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], pair_axis)
    y = turned.reshape(*heads.shape[:3], 2 * half)
    if 2 * half < heads.shape[3]:
        y = jnp.concatenate([y, heads[..., 2 * half :]], 3)
    return joined_heads(y) if x.ndim == 3 else y
