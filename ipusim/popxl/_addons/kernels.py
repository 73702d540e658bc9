"""What the ops compute, as `jax.numpy` functions."""

import jax
import jax.numpy as jnp
from jax import Array

from ipusim.ir.ops.exchange import Groups
from ipusim.lowering.xla.marking import as_op
from ipusim.popxl.fp8_utils import _best_scale


def all_reduce(x: Array, groups: Groups, op: str = "add") -> Array:
    if len(groups[0]) == 1:
        return x
    return as_op("all_reduce", lambda x: [x], [x], groups=groups, op=op)[0]


def rotate(x: Array, sin: Array, cos: Array, features: int, adjacent: bool) -> Array:
    """`x` is (batch, sequence, heads, features), and the tables are shared by the heads."""
    half = features // 2
    sin, cos = (jax.lax.stop_gradient(table[:, :, None, :]) for table in (sin, cos))
    pairs = x[..., :features].reshape(*x.shape[:-1], *((half, 2) if adjacent else (2, half)))
    axis = -1 if adjacent else -2
    a, b = (jax.lax.index_in_dim(pairs, n, axis, keepdims=False) for n in (0, 1))
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).astype(x.dtype)
    turned = turned.reshape(*x.shape[:-1], features)
    return turned if features == x.shape[-1] else jnp.concatenate([turned, x[..., features:]], -1)


def rotate_back(dy: Array, sin: Array, cos: Array, features: int, adjacent: bool) -> Array:
    return rotate(dy, -sin, cos, features, adjacent)


def sharded_cross_entropy(logits: Array, labels: Array, groups: Groups) -> tuple[Array, Array]:
    """The losses, and the negated logarithms of this replica's probabilities."""
    wide = logits.astype(jnp.float32)
    shifted = wide - all_reduce(wide.max(1, keepdims=True), groups, "max")
    surprise = jnp.log(all_reduce(jnp.exp(shifted).sum(1, keepdims=True), groups)) - shifted
    own = jnp.where(_is_label(logits, labels), surprise, 0).sum(1)
    return all_reduce(own, groups).astype(logits.dtype), surprise.astype(logits.dtype)


def cross_entropy_gradient(surprise: Array, labels: Array, dy: Array) -> Array:
    probabilities = jnp.exp(-surprise.astype(jnp.float32))
    return ((probabilities - _is_label(surprise, labels)) * dy[:, None]).astype(surprise.dtype)


def _is_label(logits: Array, labels: Array) -> Array:
    """A label that is out of range belongs to another replica."""
    return labels.astype(jnp.int32)[:, None] == jnp.arange(logits.shape[1])


def row_statistics(logits: Array, labels: Array, first_class: int) -> Array:
    """Of some classes: each sample's log-sum-exp, and the logit of its label or else 0."""
    wide = logits.astype(jnp.float32)
    own = jnp.where(_is_label(logits, labels.astype(jnp.int32) - first_class), wide, 0).sum(1)
    return jnp.stack([jax.nn.logsumexp(wide, 1), own])


def joined_loss(*statistics: Array, dtype: jnp.dtype) -> Array:
    parts = jnp.stack(statistics)
    return (jax.nn.logsumexp(parts[:, 0], 0) - parts[:, 1].sum(0)).astype(dtype)


def sharded_layer_norm(x: Array, w: Array, b: Array, epsilon: float, groups: Groups) -> Array:
    wide = x.astype(jnp.float32)
    centred = wide - all_reduce(wide.mean(1, keepdims=True), groups, "mean")
    variance = all_reduce(jnp.square(centred).mean(1, keepdims=True), groups, "mean")
    return (centred * jax.lax.rsqrt(variance + epsilon)).astype(x.dtype) * w + b


def scaled_sum_of_squares(x: Array, scale: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).sum() * scale.astype(jnp.float32).reshape(())


def best_float8_scale(x: Array, dtype: jnp.dtype) -> Array:
    return _best_scale(x.astype(jnp.float32).ravel(), dtype, jnp)[1].astype(jnp.int32)


def decompress(packed: Array, scale: Array, bias: Array) -> Array:
    """Four weights lie in each 16 bits, the first in the highest four."""
    codes = (packed[..., None] >> jnp.array([12, 8, 4, 0], packed.dtype)) & 15
    weights = codes.reshape(*packed.shape[:-1], -1).astype(scale.dtype) * scale + bias
    return weights.reshape(packed.shape[0], -1)
