"""Layer norms, with the sums that a transformer takes before them."""

import jax.numpy as jnp
import numpy as np

from ipusim._operators.microsoft.domain import microsoft
from ipusim._operators.microsoft.fusions import plus
from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.indexing import gather
from ipusim._operators.standard.normalization import layer_normalization, rms_norm
from ipusim._operators.values import Tensor
from ipusim.ir.errors import Error


@operator("SimplifiedLayerNormalization")
def simplified_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor]:
    y, inverse = rms_norm(x, scale, axis, epsilon)
    return y, inverse.astype(node.dtype(stash_type))


@microsoft("SkipLayerNormalization")
def skip_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(plus(x, skip), bias)
    return *layer_normalization(node, total, gamma, beta, epsilon=epsilon), total


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(plus(x, skip), bias)
    y, inverse = simplified_norm(node, total, gamma, epsilon=epsilon)
    return y, jnp.zeros_like(inverse), inverse, total


@microsoft("EmbedLayerNormalization")
def embed_norm(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor,
    words: Tensor,
    places: Tensor,
    segments: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor = None,
    position_ids: Tensor = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    if mask_index_type != 1 and mask is not None and node.wants(1):
        raise Error("it has a mask and gives its lengths, so its mask_index_type must be 1")
    batch, length = ids.shape
    position_ids = np.arange(length, dtype=np.int32) if position_ids is None else position_ids
    total = gather(node, words, ids) + gather(node, places, position_ids)
    if segment_ids is not None:
        total += gather(node, segments, segment_ids)
    lengths = jnp.zeros(batch) if mask is None else jnp.sum(mask == 1, 1)
    y, _, _ = layer_normalization(node, total, gamma, beta, epsilon=epsilon)
    return y, lengths.astype(np.int32), total
