"""Well-known networks in plain JAX, described by shapes so that a report allocates nothing.

Each is a frozen dataclass with `params()` and `batch(size)`, which give `jax.ShapeDtypeStruct`s,
and `loss(params, batch)`. `random_like` fills in such shapes, to run a small one.
"""

from benchmarks.models.bert import Bert
from benchmarks.models.gpt import Gpt
from benchmarks.models.layers import random_like
from benchmarks.models.resnet import ResNet
from benchmarks.models.vit import VisionTransformer

__all__ = ["Bert", "Gpt", "ResNet", "VisionTransformer", "random_like"]
