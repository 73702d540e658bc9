"""A causal language model. The defaults are those of nanoGPT's character-level model."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shaped

from benchmarks.models import layers
from benchmarks.models.layers import Tree


@dataclass(frozen=True)
class Gpt:
    depth: int = 6
    width: int = 384
    heads: int = 6
    vocabulary: int = 65
    sequence: int = 256
    # Above 1, queries are taken a chunk at a time, and their scores recomputed for the gradient.
    attention_chunks: int = 1
    dtype: Any = jnp.float32

    def params(self) -> Tree:
        width, dtype = self.width, self.dtype
        return {
            "tokens": Shaped((self.vocabulary, width), dtype),
            "positions": Shaped((self.sequence, width), dtype),
            "blocks": [layers.block_params(width, 4 * width, dtype) for _ in range(self.depth)],
            "norm": layers.norm_params(width, dtype),
        }

    def batch(self, size: int) -> Tree:
        return dict.fromkeys(("tokens", "labels"), Shaped((size, self.sequence), jnp.int32))

    def loss(self, params: Tree, batch: Tree) -> Array:
        x = params["tokens"][batch["tokens"]] + params["positions"]
        for number, block in enumerate(params["blocks"]):
            with jax.named_scope(f"block_{number}"):
                x = layers.block(block, x, self.heads, self._attend, norm_first=True)
        logits = jnp.einsum("bpc,vc->bpv", layers.normalise(params["norm"], x), params["tokens"])
        return layers.cross_entropy(logits, batch["labels"])

    def _attend(self, q: Array, k: Array, v: Array) -> Array:
        positions = jnp.arange(self.sequence)
        if self.attention_chunks == 1:
            return _causal_attention(k, v, (q, positions))
        chunks = q.reshape(q.shape[0], self.attention_chunks, -1, *q.shape[2:]).swapaxes(0, 1)
        attend = jax.checkpoint(functools.partial(_causal_attention, k, v))
        mixed = jax.lax.map(attend, (chunks, positions.reshape(self.attention_chunks, -1)))
        return mixed.swapaxes(0, 1).reshape(q.shape)


def _causal_attention(k: Array, v: Array, queries: tuple[Array, Array]) -> Array:
    q, positions = queries
    hidden = positions[:, None] < jnp.arange(k.shape[1])
    return layers.attention(q, k, v, bias=hidden.astype(q.dtype) * -1000)
