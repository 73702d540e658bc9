"""A residual network of bottleneck blocks. The defaults are those of ResNet-50 v1.5."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shaped

from benchmarks.models import layers
from benchmarks.models.layers import Tree

_EXPANSION = 4


@dataclass(frozen=True)
class ResNet:
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    image: int = 224
    classes: int = 1000
    # Keep only each block's input for the backward pass, and compute the rest again.
    checkpoint_blocks: bool = False
    dtype: Any = jnp.float16

    def params(self) -> Tree:
        channels, stages = self.width, []
        for stage, count in enumerate(self.blocks):
            narrow = self.width << stage
            wide = _EXPANSION * narrow
            first = self._block_params(channels, narrow)
            first["shortcut"] = self._conv_params(1, channels, wide)
            stages.append([first, *(self._block_params(wide, narrow) for _ in range(count - 1))])
            channels = wide
        return {
            "stem": self._conv_params(7, 3, self.width),
            "stages": stages,
            "head": layers.dense_params(channels, self.classes, self.dtype),
        }

    def batch(self, size: int) -> Tree:
        return {
            "images": Shaped((size, self.image, self.image, 3), self.dtype),
            "labels": Shaped((size,), jnp.int32),
        }

    def logits(self, params: Tree, images: Array) -> Array:
        wrap = jax.checkpoint if self.checkpoint_blocks else lambda function: function
        with jax.named_scope("stem"):
            x = wrap(_stem)(params["stem"], images)
        for stage, blocks in enumerate(params["stages"]):
            for number, block in enumerate(blocks):
                stride = 2 if stage and not number else 1
                with jax.named_scope(f"stage_{stage}/block_{number}"):
                    x = wrap(functools.partial(_bottleneck, stride=stride))(block, x)
        with jax.named_scope("head"):
            return layers.dense(params["head"], x.mean(axis=(1, 2)))

    def loss(self, params: Tree, batch: Tree) -> Array:
        return layers.cross_entropy(self.logits(params, batch["images"]), batch["labels"])

    def _conv_params(self, size: int, inputs: int, outputs: int) -> Tree:
        kernel = Shaped((size, size, inputs, outputs), self.dtype)
        return {"kernel": kernel, "norm": layers.norm_params(outputs, self.dtype)}

    def _block_params(self, inputs: int, narrow: int) -> Tree:
        return {
            "reduce": self._conv_params(1, inputs, narrow),
            "mix": self._conv_params(3, narrow, narrow),
            "expand": self._conv_params(1, narrow, _EXPANSION * narrow),
        }


def _conv(params: Tree, x: Array, stride: int = 1) -> Array:
    x = jax.lax.conv_general_dilated(
        x, params["kernel"], (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return layers.normalise(params["norm"], x, axes=(0, 1, 2))


def _stem(params: Tree, images: Array) -> Array:
    x = jax.nn.relu(_conv(params, images, 2))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def _bottleneck(params: Tree, x: Array, stride: int) -> Array:
    shortcut = _conv(params["shortcut"], x, stride) if "shortcut" in params else x
    x = jax.nn.relu(_conv(params["reduce"], x))
    x = jax.nn.relu(_conv(params["mix"], x, stride))
    return jax.nn.relu(shortcut + _conv(params["expand"], x))
