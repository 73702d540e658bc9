"""Normalisation layers. Statistics are taken in float32."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ipusim._operators.standard import normalization
from ipusim._operators.values import along, widened
from ipusim._torch.aten.registry import Writing, aten

Optional = Array | None


def _affine(y: Array, weight: Optional, bias: Optional) -> Array:
    y = y if weight is None else y * weight.astype(y.dtype)
    return y if bias is None else y + bias.astype(y.dtype)


def _last(x: Array, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(shape), x.ndim))


@aten("layer_norm", is_typed=False)
def layer_norm(
    x: Array,
    normalized_shape: Sequence[int],
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
) -> Array:
    mean, variance = normalization.moments(wide := widened(x), _last(x, normalized_shape))
    return _affine((wide - mean) * lax.rsqrt(variance + eps), weight, bias).astype(x.dtype)


@aten("rms_norm")
def rms_norm(
    x: Array, normalized_shape: Sequence[int], weight: Optional = None, eps: Any = None
) -> Array:
    wide = widened(x)
    square = jnp.square(wide).mean(_last(x, normalized_shape), keepdims=True)
    return _affine(
        wide * lax.rsqrt(square + (jnp.finfo(wide.dtype).eps if eps is None else eps)), weight, None
    )


@aten("group_norm", is_typed=False)
def group_norm(
    x: Array, num_groups: int, weight: Optional = None, bias: Optional = None, eps: float = 1e-5
) -> Array:
    weight = jnp.ones(x.shape[1], x.dtype) if weight is None else weight
    bias = jnp.zeros(x.shape[1], x.dtype) if bias is None else bias
    return normalization.group_norm(x, weight, bias, num_groups, eps)[0]


@aten("batch_norm", is_typed=False)
def batch_norm(
    x: Array,
    weight: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Writing:
    """Unlike ONNX's, its running variance is unbiased."""
    wide, writes = widened(x), {}
    if training:
        axes = (0, *range(2, x.ndim))
        mean = wide.mean(axes, keepdims=True)
        centred = wide - lax.stop_gradient(mean)
        variance = jnp.square(centred).mean(axes, keepdims=True)
        count = x.size // x.shape[1]
        if running_mean is not None:
            unbiased = variance * (count / max(count - 1, 1))
            for name, old, new in (
                ("running_mean", running_mean, mean),
                ("running_var", running_var, unbiased),
            ):
                writes[name] = lax.stop_gradient(
                    (1 - momentum) * widened(old) + momentum * new.ravel()
                )
    else:
        mean, variance = (along(widened(each), 1, x.ndim) for each in (running_mean, running_var))
        centred = wide - mean
    weight, bias = (None if each is None else along(each, 1, x.ndim) for each in (weight, bias))
    scale = _affine(lax.rsqrt(variance + eps), weight, None)
    if training:
        # A zero that brings back the mean's gradient, so the backward pass reads `centred` alone.
        bias = _affine((lax.stop_gradient(mean) - mean) * scale, None, bias)
    return Writing(_affine(centred, scale, bias).astype(x.dtype), writes)


@aten("_weight_norm", is_typed=False)
def weight_norm(x: Array, g: Array, dim: int = 0) -> Array:
    others = tuple(axis for axis in range(x.ndim) if axis != dim)
    return x * (g * lax.rsqrt(jnp.square(widened(x)).sum(others, keepdims=True))).astype(x.dtype)
