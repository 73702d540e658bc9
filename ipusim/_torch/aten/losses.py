"""The losses that are better kept whole. `reduction` is 0 for none, 1 for a mean, 2 for a sum."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipusim._operators.values import widened
from ipusim._torch.aten.registry import aten


def _reduced(losses: Array, reduction: int, count: Any) -> Array:
    return losses if reduction == 0 else losses.sum() / count if reduction == 1 else losses.sum()


def _classes_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1) if x.ndim > 2 else x


def _likelihood(
    scores: Array, target: Array, weight: Any, reduction: int, ignored: int, smoothing: float = 0.0
) -> Array:
    counted = target != ignored
    labels = jnp.where(counted, target, 0)
    shares = (
        counted.astype(scores.dtype) if weight is None else jnp.where(counted, weight[labels], 0)
    )
    picked = jnp.take_along_axis(scores, labels[..., None], -1, mode="clip")[..., 0]
    losses = -jnp.where(counted, picked, 0) * shares
    if smoothing:
        spread = -(scores if weight is None else scores * weight).mean(-1)
        losses = (1 - smoothing) * losses + smoothing * jnp.where(counted, spread, 0)
    return _reduced(losses, reduction, shares.sum())


@aten("nll_loss", "nll_loss_nd", "nll_loss2d", is_typed=False)
def nll_loss(
    x: Array, target: Array, weight: Any = None, reduction: int = 1, ignore_index: int = -100
) -> Array:
    scores = widened(_classes_last(x))
    labels = target.reshape(scores.shape[:-1])
    return _likelihood(scores, labels, weight, reduction, ignore_index).astype(x.dtype)


@aten("cross_entropy_loss", is_typed=False)
def cross_entropy(
    x: Array,
    target: Array,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    scores = jax.nn.log_softmax(widened(_classes_last(x)))
    if not jnp.issubdtype(target.dtype, jnp.floating):
        labels = target.reshape(scores.shape[:-1])
        return _likelihood(scores, labels, weight, reduction, ignore_index, label_smoothing).astype(
            x.dtype
        )
    shares = _classes_last(target) * (1 - label_smoothing) + label_smoothing / scores.shape[-1]
    losses = -(scores * (shares if weight is None else shares * weight)).sum(-1)
    return _reduced(losses, reduction, losses.size).astype(x.dtype)


@aten("ctc_loss", is_typed=False)
def ctc_loss(
    x: Array,
    targets: Array,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Array:
    """As in PyTorch, the gradient is that at the logits whose log-softmax `x` is."""
    scores = widened(x if x.ndim == 3 else x[:, None]).swapaxes(0, 1)
    steps, counts = (jnp.asarray(each).reshape(-1, 1) for each in (input_lengths, target_lengths))
    if targets.ndim == 1:  # all the samples' labels in a row
        starts = jnp.cumsum(counts, 0) - counts
        targets = jnp.take(targets, starts + jnp.arange(targets.size), mode="clip")
    is_over, is_blank = (
        jnp.arange(y.shape[1]) >= n for y, n in ((scores, steps), (targets, counts))
    )
    losses = optax.ctc_loss(
        scores, is_over.astype(float), targets, is_blank.astype(float), blank_id=blank
    )
    # Optax normalises each step, and gives an alignment that cannot be had a huge finite loss.
    norms = jnp.where(is_over, 0, jax.nn.logsumexp(scores, -1)).sum(1)
    losses = jnp.where(
        losses < 5e4, losses - jax.lax.stop_gradient(norms), 0 if zero_infinity else jnp.inf
    )
    if reduction == 1:
        losses /= jnp.maximum(counts[:, 0], 1)
    return _reduced(losses if x.ndim == 3 else losses[0], reduction, losses.size).astype(x.dtype)


@jax.custom_jvp
def _surprise(p: Array, target: Array) -> Array:
    yes, no = jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)
    return (target - 1) * no - target * yes


@_surprise.defjvp
def _surprise_slope(operands: Any, slopes: Any) -> tuple[Array, Array]:
    """It is finite at 0 and at 1, as PyTorch's is."""
    p, target = operands
    by_p = (p - target) / jnp.maximum(p * (1 - p), 1e-12)
    return _surprise(p, target), by_p * slopes[0] + (jnp.log1p(-p) - jnp.log(p)).clip(
        -100, 100
    ) * slopes[1]


@aten("binary_cross_entropy")
def binary_cross_entropy(x: Array, target: Array, weight: Any = None, reduction: int = 1) -> Array:
    losses = _surprise(wide := widened(x), target.astype(wide.dtype))
    return _reduced(losses if weight is None else losses * weight, reduction, losses.size)
