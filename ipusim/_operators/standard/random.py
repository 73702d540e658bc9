"""Operators that draw random numbers, from the key that the evaluator was given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, widened


def may_draw(node: onnx.NodeProto) -> bool:
    """Whether the node can need a key outside training."""
    if node.op_type == "Dropout":
        return any(node.input[2:])
    return node.op_type in ("Bernoulli", "Multinomial") or node.op_type.startswith("Random")


def dropped(x: Tensor, kept: Tensor, ratio: Any) -> Tensor:
    """Zeros, and where `kept`, `x / (1 - ratio)`. An IPU multiplies by the reciprocal."""
    scale: Any
    if isinstance(ratio, jax.Array):
        scale = (1 / (1 - ratio)).astype(x.dtype)
    else:
        scale = 1 / (1 - float(ratio)) if ratio < 1 else 0
    return jnp.where(jnp.broadcast_to(kept, x.shape), jnp.multiply(x, scale), 0).astype(x.dtype)


@operator("Dropout", static=["training_mode"])
def dropout(
    node: Node,
    x: Tensor,
    ratio: Any = None,
    training_mode: Any = None,
    *,
    seed: int | None = None,
    is_test: int = 1,
) -> tuple[Tensor, Tensor]:
    mask_dtype = bool if node.opset >= 10 else x.dtype
    if not (node.evaluator.training or (training_mode is not None and training_mode.item())):
        return x, jnp.ones(x.shape, mask_dtype)
    xp: Any = jnp if isinstance(ratio, jax.Array) else np
    ratio = xp.asarray(0.5 if ratio is None else ratio, np.float32).reshape(())
    mask = jax.random.bernoulli(node.key(seed), 1 - ratio, x.shape)
    return dropped(x, mask, ratio), mask.astype(mask_dtype)


def _element_type(x: Tensor, dtype: int | None) -> int:
    return dtype or onnx.helper.np_dtype_to_tensor_dtype(x.dtype)


@operator("RandomNormal")
def normal(
    node: Node,
    *,
    shape: list[int],
    dtype: int = onnx.TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return mean + scale * jax.random.normal(node.key(seed), node.allocate(shape), node.dtype(dtype))


@operator("RandomUniform")
def uniform(
    node: Node,
    *,
    shape: list[int],
    dtype: int = onnx.TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return jax.random.uniform(node.key(seed), node.allocate(shape), node.dtype(dtype), low, high)


@operator("RandomNormalLike", "RandomUniformLike")
def draw_like(node: Node, x: Tensor, *, dtype: int | None = None, **attributes: Any) -> Tensor:
    draw: Any = normal if node.op_type == "RandomNormalLike" else uniform
    return draw(node, shape=x.shape, dtype=_element_type(x, dtype), **attributes)


@operator("Bernoulli")
def bernoulli(
    node: Node, p: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    draws = jax.random.bernoulli(node.key(seed), widened(p))
    return draws.astype(node.dtype(_element_type(p, dtype)))


@operator("Multinomial")
def multinomial(
    node: Node,
    logits: Tensor,
    *,
    dtype: int = onnx.TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    shape = node.allocate([logits.shape[0], sample_size])
    draws = jax.random.categorical(node.key(seed), widened(logits)[:, None], shape=shape)
    return draws.astype(node.dtype(dtype))
