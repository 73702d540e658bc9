"""Normalisation layers. Statistics are always taken in at least float32."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, normalize_axis, widened
from ipusim.ir.errors import Error


def moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with the reduced axes kept."""
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), axes, keepdims=True)


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    if parameter.shape != x.shape[1 : 1 + max(parameter.ndim, 1)]:
        raise Error(f"a parameter of shape {parameter.shape} does not suit an input of {x.shape}")
    shape = parameter.shape + (1,) * (x.ndim - 1 - parameter.ndim)
    return jnp.reshape(parameter, shape).astype(x.dtype)


@operator("BatchNormalization")
def batch_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> tuple[Tensor, ...]:
    data = widened(x[:, None] if x.ndim == 1 else x)
    statistics: tuple[Tensor, ...] = ()
    # Before opset 14, asking for the statistics is what selects training.
    if training_mode or (node.opset < 14 and node.wants(1) and not is_test):
        axes = (0, *range(1 + mean.ndim, data.ndim))
        current = [moment.reshape(mean.shape) for moment in moments(data, axes)]
        running = [
            widened(old) * momentum + new * (1 - momentum)
            for old, new in zip((mean, variance), current, strict=True)
        ]
        dtypes = (mean.dtype, variance.dtype) * 2
        statistics = tuple(map(jnp.astype, (*running, *current), dtypes))
        mean, variance = current
    factor = _per_channel(scale, data) * lax.rsqrt(_per_channel(variance, data) + epsilon)
    y = (data - _per_channel(mean, data)) * factor + _per_channel(bias, data)
    return y.astype(x.dtype).reshape(x.shape), *statistics


def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, groups: int, epsilon: float, strided: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each group's mean and inverse standard deviation, flat.

    A group is a run of channels or, if `strided`, every `groups`-th channel.
    """
    batch, channels = x.shape[:2]
    if groups < 1 or channels % groups:
        raise Error(f"{channels} channels do not divide into {groups} groups")
    if not scale.size == bias.size == channels:
        raise Error(
            f"{channels} channels need as many scales and biases, not {scale.size} and {bias.size}"
        )
    split, within = (
        ((channels // groups, groups), 1) if strided else ((groups, channels // groups), 2)
    )
    grouped = widened(x).reshape(batch, *split, *x.shape[2:])
    mean, variance = moments(grouped, (within, *range(3, grouped.ndim)))
    centred, inverse = grouped - mean, lax.rsqrt(variance + epsilon)
    y = (centred * inverse).reshape(x.shape)
    y = y * _per_channel(scale.ravel(), y) + _per_channel(bias.ravel(), y)
    return y.astype(x.dtype), mean.ravel().astype(x.dtype), inverse.ravel().astype(x.dtype)


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return group_norm(x, scale, bias, x.shape[1], epsilon)[0]


@operator("GroupNormalization")
def group_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if node.opset < 21 and scale.size == num_groups != x.shape[1]:
        scale, bias = (jnp.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return group_norm(x, scale, bias, num_groups, epsilon)[0]


@operator("LayerNormalization")
def layer_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    data = widened(x)
    mean, variance = moments(data, tuple(range(normalize_axis(axis, x.ndim), x.ndim)))
    inverse = lax.rsqrt(variance + epsilon)
    y = ((data - mean) * inverse).astype(x.dtype) * jnp.broadcast_to(scale, x.shape)
    y = y if bias is None else y + jnp.broadcast_to(bias, x.shape)
    return y, mean.astype(node.dtype(stash_type)), inverse.astype(node.dtype(stash_type))


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return rms_norm(x, scale, axis, epsilon)[0]


def rms_norm(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of each row's root mean square."""
    data, axes = widened(x), tuple(range(normalize_axis(axis, x.ndim), x.ndim))
    inverse = lax.rsqrt(jnp.mean(jnp.square(data), axes, keepdims=True) + epsilon)
    return (data * inverse).astype(scale.dtype) * jnp.broadcast_to(scale, x.shape), inverse


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = moments(widened(x), tuple(axes or range(x.ndim)))
    return ((widened(x) - mean) / (jnp.sqrt(variance) + epsilon)).astype(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise Error(f"p is 1 or 2, not {p}")
    total = jnp.sum(jnp.abs(widened(x)) ** p, axis, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return (x / (total if p == 1 else jnp.sqrt(total))).astype(x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares, spatial = jnp.square(widened(x)), x.ndim - 2
    before, after = (min(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    total = lax.reduce_window(
        squares,
        np.zeros((), squares.dtype),
        lax.add,
        (1, before + 1 + after, *[1] * spatial),
        (1,) * x.ndim,
        [(0, 0), (before, after), *[(0, 0)] * spatial],
    )
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)
