"""A decoder in the style of Llama: RMS norm, rotary positions, grouped queries and a gated MLP."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shaped

from benchmarks.models import layers
from benchmarks.models.layers import Tree


@dataclass(frozen=True)
class Decoder:
    """The defaults give 150 million weights."""

    width: int = 768
    depth: int = 16
    heads: int = 12
    kv_heads: int = 4
    hidden: int = 2048
    vocabulary: int = 32_000
    sequence: int = 1024
    is_scanned: bool = True  # or else its layers are written out
    dtype: Any = jnp.float16

    def params(self) -> Tree:
        width, shared = self.width, self.width // self.heads * self.kv_heads
        shapes = {
            "q": (width, width),
            "k": (width, shared),
            "v": (width, shared),
            "o": (width, width),
            "gate": (width, self.hidden),
            "up": (width, self.hidden),
            "down": (self.hidden, width),
            "norm1": (width,),
            "norm2": (width,),
        }
        leading = (self.depth,) if self.is_scanned else ()
        block = {name: Shaped((*leading, *shape), self.dtype) for name, shape in shapes.items()}
        return {
            "tokens": Shaped((self.vocabulary, width), self.dtype),
            "blocks": block if self.is_scanned else [block] * self.depth,
            "norm": Shaped((width,), self.dtype),
            "head": Shaped((width, self.vocabulary), self.dtype),
        }

    def batch(self, size: int) -> Tree:
        return dict.fromkeys(("tokens", "labels"), Shaped((size, self.sequence), jnp.int32))

    def cache(self, size: int) -> Tree:
        shape = (self.depth, size, self.sequence, self.kv_heads, self.width // self.heads)
        return Shaped(shape, self.dtype), Shaped(shape, self.dtype)

    def loss(self, params: Tree, batch: Tree) -> Array:
        @jax.checkpoint
        def layer(x: Array, block: Tree) -> tuple[Array, None]:
            return self._layer(block, x, jnp.arange(self.sequence))[0], None

        x = params["tokens"][batch["tokens"]]
        if self.is_scanned:
            x = jax.lax.scan(layer, x, params["blocks"])[0]
        else:
            for block in params["blocks"]:
                x = layer(x, block)[0]
        return layers.cross_entropy(_norm(x, params["norm"]) @ params["head"], batch["labels"])

    def decode(
        self, params: Tree, cache: Tree, token: Array, count: int = 128
    ) -> tuple[Array, Tree]:
        """The likeliest `count` tokens after each of `token`, and the cache that they fill."""

        def step(state: Tree, position: Array) -> tuple[Tree, Array]:
            def layer(x: Array, own: Tree) -> tuple[Array, Tree]:
                return self._layer(own[0], x, position[None], own[1])

            x, cache = jax.lax.scan(
                layer, params["tokens"][state[0]][:, None], (params["blocks"], state[1])
            )
            token = jnp.argmax(_norm(x[:, 0], params["norm"]) @ params["head"], -1)
            return (token, cache), token

        (_, cache), tokens = jax.lax.scan(step, (token, cache), jnp.arange(count))
        return tokens.T, cache

    def _layer(
        self, block: Tree, x: Array, positions: Array, cache: Tree = None
    ) -> tuple[Array, Tree]:
        y, size = _norm(x, block["norm1"]), self.width // self.heads
        q, k, v = ((y @ block[name]).reshape(*x.shape[:2], -1, size) for name in "qkv")
        q, k = _rotated(q, positions), _rotated(k, positions)
        if cache is not None:
            k, v = cache = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, new, positions[0], 1)
                for old, new in zip(cache, (k, v), strict=True)
            )
        k, v = (jnp.repeat(each, self.heads // self.kv_heads, 2) for each in (k, v))
        scores = jnp.einsum("bqhc,bkhc->bhqk", q, k) * size**-0.5
        weights = jax.nn.softmax(
            jnp.where(positions[:, None] >= jnp.arange(k.shape[1]), scores, -1e4)
        )
        x = x + jnp.einsum("bhqk,bkhc->bqhc", weights, v).reshape(x.shape) @ block["o"]
        y = _norm(x, block["norm2"])
        return x + (jax.nn.silu(y @ block["gate"]) * (y @ block["up"])) @ block["down"], cache


SIZES = {
    "150M": Decoder(),
    "1.2B": Decoder(2048, 24, 32, 8, 5632),
    "6.7B": Decoder(4096, 32, 32, 32, 11_008),
}


def _norm(x: Array, scale: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale


def _rotated(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
