"""GroupQueryAttention, the attention of decoders, whose cache has a fill level for each sample."""

import jax.numpy as jnp
import numpy as np

from ipusim._operators.microsoft.domain import microsoft, refuse
from ipusim._operators.node import Node
from ipusim._operators.standard.attention import (
    attended,
    joined_heads,
    rotary_embedding,
    scaled_scores,
    split_heads,
)
from ipusim._operators.standard.normalization import rms_norm
from ipusim._operators.standard.reductions import softmax
from ipusim._operators.values import Tensor, along
from ipusim.ir.errors import Error

_WHOLE = "Export the model with a cache that holds the whole sequence"


@microsoft("GroupQueryAttention", static=["total_length"])
def grouped_attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past_key: Tensor,
    past_value: Tensor,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor = None,
    sin: Tensor = None,
    position_ids: Tensor = None,
    bias: Tensor = None,
    head_sink: Tensor = None,
    k_scale: Tensor = None,
    v_scale: Tensor = None,
    q_norm_weight: Tensor = None,
    k_norm_weight: Tensor = None,
    query_counts: Tensor = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Tensor, ...]:
    refuse(
        "Export the model with a cache of floats",
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
        k_scale=k_scale is not None,
        v_scale=v_scale is not None,
    )
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise Error("its local_window_size must be -1, or positive in a causal attention")
    if k is None:
        packed = split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = jnp.split(packed, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = split_heads(q, num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    batch, _, queries, _ = q.shape
    if k.shape[2] != queries:
        raise Error(f"it has {k.shape[2]} new keys for {queries} queries, and needs one for each")

    total, stored = total_length.item(), 0 if past_key is None else past_key.shape[2]
    keys = stored + queries if sliding_window_cache else node.allocate([max(total, stored)])[0]
    ends = last_places.reshape(batch, 1) + 1
    if query_counts is not None:
        starts = ends - query_counts.reshape(batch, 1)
    else:  # only a first prompt may be padded, on its right
        starts = ends - queries if total != queries else np.zeros((batch, 1), np.int32)
    places, dropped = starts + jnp.arange(queries), 0
    if sliding_window_cache:
        refuse(_WHOLE, attention_bias=bias is not None, qk_output=qk_output)
        dropped = _dropped(starts, stored, local_window_size)
    node.require(
        (starts >= 0) & (starts - dropped <= stored) & (ends > 0) & (ends - dropped <= keys),
        f"its seqlens_k does not suit {queries} new tokens, {stored} past and {total} in all",
    )

    if q_norm_weight is not None:
        q, _ = rms_norm(q, q_norm_weight, -1, q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k, _ = rms_norm(k, k_norm_weight, -1, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if position_ids is None:
            position_ids = jnp.minimum(places, ends - 1)  # padding may lie past the tables' end
        elif total == queries:
            position_ids = position_ids.reshape(-1)[:1, None] + places
        turning = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.shape[-1]}
        q, k = (rotary_embedding(node, x, cos, sin, position_ids, **turning) for x in (q, k))
    places = places - dropped
    k, v = _written(past_key, k, places, keys), _written(past_value, v, places, keys)

    scores = scaled_scores(q, k, scale or None)
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    if bias is not None:
        scores += _lengthened(bias[..., :keys], 3, keys)
    visible = _visible(places if causal else ends - 1, keys, local_window_size)
    sinks = jnp.zeros(num_heads) if head_sink is None and smooth_softmax == 1 else head_sink
    weights = _softmax_beside(jnp.where(visible, scores, -np.inf), sinks)
    y = joined_heads(attended(weights, v).astype(q.dtype))
    if sliding_window_cache:
        rows = _dropped(ends, stored, local_window_size) - dropped + jnp.arange(stored)
        k, v = (jnp.take_along_axis(x, rows[:, None, :, None], 2, mode="clip") for x in (k, v))
    if not qk_output:
        return y, k, v
    shown = {1: jnp.where(visible, scores, 0), 2: weights}[qk_output]
    return y, k, v, shown[..., :total].astype(q.dtype)


def _dropped(length: Tensor, capacity: int, window: int) -> Tensor:
    """How many of `length` tokens a sliding cache has lost. When full, it keeps just a window."""
    if not 0 < window <= capacity:
        raise Error(f"its sliding cache of {capacity} cannot hold a local_window_size of {window}")
    at_once = capacity - window + 1
    return -(-jnp.maximum(length - capacity, 0) // at_once) * at_once


def _written(past: Tensor, new: Tensor, places: Tensor, length: int) -> Tensor:
    """A cache of `length`: the past up to `places`, the new tokens there, and then zeros."""
    batch, heads, _, width = new.shape
    if past is None or not past.shape[2]:
        cache = jnp.zeros((batch, heads, length, width), new.dtype)
    else:
        cache = _lengthened(past, 2, length)
        # An unfilled part may hold anything, and a weight of zero would not hide a NaN.
        cache = jnp.where(along(jnp.arange(length), 2, 4) < places[:, :1, None, None], cache, 0)
    samples = jnp.arange(batch)[:, None]
    return cache.at[samples, :, places].set(new.swapaxes(1, 2), mode="drop")


def _lengthened(x: Tensor, axis: int, length: int) -> Tensor:
    widths = [(0, length - size if each == axis else 0) for each, size in enumerate(x.shape)]
    return x if x.shape[axis] == length else jnp.pad(x, widths)


def _visible(places: Tensor, keys: int, window: int) -> Tensor:
    """Each query sees the keys up to its place, or the last `window` of them."""
    age = places[:, None, :, None] - jnp.arange(keys)
    return age >= 0 if window < 0 else (age >= 0) & (age < window)


def _softmax_beside(scores: Tensor, sinks: Tensor) -> Tensor:
    """`sinks` holds one more score for each head, which takes its share and has no value."""
    if sinks is None:
        return softmax(scores, -1, 13)
    column = jnp.broadcast_to(along(sinks.astype(scores.dtype), 1, 4), (*scores.shape[:3], 1))
    return softmax(jnp.concatenate([scores, column], -1), -1, 13)[..., :-1]
