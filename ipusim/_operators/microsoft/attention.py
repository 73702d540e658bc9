"""The attentions whose heads each have keys of their own, and rotary embedding."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipusim._operators.microsoft.domain import UNFUSED, microsoft, refuse
from ipusim._operators.microsoft.fusions import plus
from ipusim._operators.node import Node
from ipusim._operators.standard.attention import (
    attended,
    joined_heads,
    rotary_embedding,
    scaled_scores,
    split_heads,
)
from ipusim._operators.standard.reductions import softmax
from ipusim._operators.values import Tensor
from ipusim.ir.errors import Error

_GROWING = "Export the model with a cache that grows, or with GroupQueryAttention"


@microsoft("Attention")
def projecting_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    past: Tensor = None,
    attention_bias: Tensor = None,
    past_sequence_length: Tensor = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    refuse(_GROWING, past_sequence_length=past_sequence_length is not None)
    projected = plus(jnp.matmul(x, weights), bias)
    return self_attention(projected, mask, past, attention_bias, **attributes)


def self_attention(
    projected: Tensor,
    mask: Tensor,
    past: Tensor,
    attention_bias: Tensor = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    **scoring: Any,
) -> tuple[Tensor, Tensor]:
    """`projected` holds queries, keys and values side by side; `past` stacks keys on values."""
    refuse(_GROWING, past_present_share_buffer=past_present_share_buffer)
    refuse(UNFUSED, do_rotary=do_rotary, rotary_embedding_dim=rotary_embedding_dim)
    cuts = np.cumsum(qkv_hidden_sizes[:2]).tolist() if qkv_hidden_sizes else 3
    q, k, v = (split_heads(part, num_heads) for part in jnp.split(projected, cuts, -1))
    if past is not None:
        k, v = jnp.concatenate([past[0], k], 2), jnp.concatenate([past[1], v], 2)
    offset = 0 if past is None else past.shape[3]
    y, _ = _attend(q, k, v, mask, attention_bias, offset, **scoring)
    return y, jnp.stack([k, v]) if k.shape == v.shape else None


@microsoft("MultiHeadAttention")
def multi_head_attention(
    q: Tensor,
    k: Tensor = None,
    v: Tensor = None,
    bias: Tensor = None,
    mask: Tensor = None,
    attention_bias: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    past_sequence_length: Tensor = None,
    cache_indirection: Tensor = None,
    *,
    num_heads: int,
    **scoring: Any,
) -> tuple[Tensor, ...]:
    refuse(
        _GROWING,
        past_sequence_length=past_sequence_length is not None,
        cache_indirection=cache_indirection is not None,
    )
    if k is None:
        q, k, v = _unpacked(q)
    elif v is None:
        k, v = _unpacked(k)
    biases = [None] * 3 if bias is None else jnp.split(bias, [q.shape[2], 2 * q.shape[2]])
    # Keys and values that come in heads are a cache, which has had its bias.
    q, k, v = (
        x if x.ndim == 4 else split_heads(plus(x, own), num_heads)
        for x, own in zip((q, k, v), biases, strict=True)
    )
    if past_key is not None:
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)
    offset = 0 if past_key is None else past_key.shape[2]
    y, scores = _attend(q, k, v, mask, attention_bias, offset, **scoring)
    return y, k, v, scores


def _unpacked(x: Tensor) -> list[Tensor]:
    """From [batch, tokens, heads, parts, width], each part as [batch, tokens, hidden]."""
    if x.ndim != 5:
        raise Error(f"an input that packs several has five dimensions, not the shape {x.shape}")
    return [x[:, :, :, part].reshape(*x.shape[:2], -1) for part in range(x.shape[3])]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    bias: Tensor,
    offset: int,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, Tensor]:
    """The result, and the scores before their softmax. `offset` is the first query's place."""
    scores = plus(scaled_scores(q, k, scale or None), bias)
    batch, _, queries, keys = scores.shape
    if mask is not None:
        penalty = jnp.where(_visible(mask, batch, keys), 0, mask_filter_value)
        scores += penalty.astype(scores.dtype)
    if unidirectional and queries > 1:
        is_past = jnp.arange(keys) <= jnp.arange(queries)[:, None] + offset
        scores = jnp.where(is_past, scores, jnp.finfo(scores.dtype).min)
    y = attended(softmax(scores, -1, 13), v).astype(q.dtype)
    return joined_heads(y), scores.astype(q.dtype)


def _visible(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Which keys count, shaped to suit the scores. A vector holds ends, and then maybe starts."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Error(
            f"ipusim does not implement a mask of shape {mask.shape}. Export the model with one of "
            "[batch], [2 * batch], [batch, keys] or [batch, queries, keys]"
        )
    bounds, places = mask.reshape(-1, batch, 1, 1, 1), jnp.arange(keys)
    return places < bounds[0] if len(bounds) == 1 else (places < bounds[0]) & (places >= bounds[1])


@microsoft("RotaryEmbedding")
def rotary_from_positions(
    node: Node,
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    refuse("Multiply the tables by it instead", scale=scale != 1)
    refuse("Export the model with padded batches", is_packed_batching=is_packed_batching)
    if position_ids.ndim < 2:  # the place of the first token
        position_ids = position_ids.reshape(1, 1) + jnp.arange(x.shape[-2])
    return rotary_embedding(
        node,
        x,
        cos,
        sin,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[-1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
