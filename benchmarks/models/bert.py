"""BERT, trained to fill in masked tokens. The defaults are BERT-Large's."""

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
class Bert:
    depth: int = 24
    width: int = 1024
    heads: int = 16
    vocabulary: int = 30522
    sequence: int = 128
    # The data loader moves the masked positions to the front, so only these are predicted.
    masked: int = 20
    dtype: Any = jnp.float16

    def params(self) -> Tree:
        width, dtype = self.width, self.dtype
        return {
            "tokens": Shaped((self.vocabulary, width), dtype),
            "positions": Shaped((self.sequence, width), dtype),
            "norm": layers.norm_params(width, dtype),
            "blocks": [layers.block_params(width, 4 * width, dtype) for _ in range(self.depth)],
            "head": layers.dense_params(width, width, dtype),
            "head_norm": layers.norm_params(width, dtype),
        }

    def batch(self, size: int) -> Tree:
        return {
            "tokens": Shaped((size, self.sequence), jnp.int32),
            "mask": Shaped((size, self.sequence), jnp.int32),
            "labels": Shaped((size, self.masked), jnp.int32),
        }

    def loss(self, params: Tree, batch: Tree) -> Array:
        with jax.named_scope("embedding"):
            x = params["tokens"][batch["tokens"]] + params["positions"]
            x = layers.normalise(params["norm"], x)
            bias = (batch["mask"][:, None, None] - 1).astype(self.dtype) * 1000
        attend = functools.partial(layers.attention, bias=bias)
        for number, block in enumerate(params["blocks"]):
            with jax.named_scope(f"block_{number}"):
                x = layers.block(block, x, self.heads, attend, norm_first=False)
        with jax.named_scope("head"):
            x = jax.nn.gelu(layers.dense(params["head"], x[:, : self.masked]))
            x = layers.normalise(params["head_norm"], x)
            logits = jnp.einsum("bpc,vc->bpv", x, params["tokens"])
            return layers.cross_entropy(logits, batch["labels"])
