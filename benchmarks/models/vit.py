"""A vision transformer. The defaults give 729 tokens of width 1152 in 27 blocks."""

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
class VisionTransformer:
    depth: int = 27
    width: int = 1152
    hidden: int = 4304
    heads: int = 16
    image: int = 384
    patch: int = 14
    dtype: Any = jnp.float16
    # The type of the blocks' kernels and products, such as `jnp.float8_e4m3fnuz`.
    matmul_dtype: Any = None

    def params(self) -> Tree:
        width, dtype = self.width, self.dtype
        block = layers.block_params(width, self.hidden, dtype, self.matmul_dtype)
        return {
            "patches": Shaped((self.patch, self.patch, 3, width), dtype),
            "positions": Shaped(((self.image // self.patch) ** 2, width), dtype),
            "blocks": [block] * self.depth,
            "norm": layers.norm_params(width, dtype),
        }

    def batch(self, size: int) -> Tree:
        return {
            "images": Shaped((size, self.image, self.image, 3), self.dtype),
            "labels": Shaped((size,), jnp.int32),
        }

    def embed(self, params: Tree, images: Array) -> Array:
        x = jax.lax.conv_general_dilated(
            images,
            params["patches"],
            (self.patch, self.patch),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        x = x.reshape(len(images), -1, self.width) + params["positions"]
        attend = functools.partial(layers.attention, dtype=self.matmul_dtype)
        for number, block in enumerate(params["blocks"]):
            with jax.named_scope(f"block_{number}"):
                x = layers.block(block, x, self.heads, attend, norm_first=True)
        return layers.normalise(params["norm"], x).mean(axis=1)

    def loss(self, params: Tree, batch: Tree) -> Array:
        return layers.cross_entropy(self.embed(params, batch["images"]), batch["labels"])
