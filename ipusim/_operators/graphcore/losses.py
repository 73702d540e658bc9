"""Losses. `reduction` is "Mean", "Sum" or "None"."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.graphcore.domain import graphcore
from ipusim._operators.graphcore.readings import magnitude
from ipusim._operators.node import Node
from ipusim._operators.values import Tensor, is_integer, widened
from ipusim.ir.errors import Error

_IMPOSSIBLE = -1e30  # a log probability of zero that keeps gradients finite


def _reduced(losses: Tensor, reduction: str, count: Tensor = None) -> Tensor:
    if reduction not in ("Mean", "Sum", "None"):
        raise Error(f"reduction is 'Mean', 'Sum' or 'None', not {reduction!r}")
    if reduction == "None":
        return losses
    total = jnp.sum(losses)
    return total if reduction == "Sum" else total / (losses.size if count is None else count)


@graphcore("IdentityLoss")
def identity_loss(x: Tensor, *, reduction: str = "Mean") -> Tensor:
    return _reduced(widened(x), reduction).astype(x.dtype)


@graphcore("L1")
def l1_loss(x: Tensor, *, reduction: str = "Mean", **keyword: float) -> Tensor:
    return _reduced(keyword.get("lambda", 1.0) * magnitude(widened(x)), reduction).astype(x.dtype)


def nll(
    probabilities: Tensor, labels: Tensor, reduction: str, ignored: int | None, is_log: int = 0
) -> Tensor:
    """The negative log likelihood. Classes are the last axis, and a mean skips ignored labels."""
    labels = jnp.asarray(labels).astype(np.int32)
    is_label = labels[..., None] == jnp.arange(probabilities.shape[-1], dtype=np.int32)
    picked = jnp.where(is_label, widened(probabilities), 0).sum(-1)
    if not is_log:
        picked = jnp.log(_at_least_normal(picked, probabilities.dtype))
    if ignored is None:
        return _reduced(-picked, reduction).astype(probabilities.dtype)
    counted = labels != ignored
    count = jnp.maximum(counted.sum(), 1)
    return _reduced(jnp.where(counted, -picked, 0), reduction, count).astype(probabilities.dtype)


def _at_least_normal(probabilities: Tensor, dtype: np.dtype) -> Tensor:
    """A probability that has underflowed `dtype` gives a large loss, not an infinite one."""
    if dtype != np.float16:
        return jnp.maximum(probabilities, np.finfo(np.float32).tiny)
    # Training meets this floor, so the gradient goes on below it, as on an IPU.
    shortfall = jnp.maximum(float(np.finfo(np.float16).tiny) - probabilities, 0)
    return probabilities + lax.stop_gradient(shortfall)


@graphcore("Nll")
def negative_log_likelihood(
    probabilities: Tensor,
    labels: Tensor,
    *,
    reduction: str = "Mean",
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
) -> Tensor:
    if not is_integer(labels.dtype):
        raise Error(f"its labels must be integers, not {labels.dtype}")
    if labels.shape != probabilities.shape[:-1]:
        raise Error(
            f"its labels must have the shape {list(probabilities.shape[:-1])}, that of the "
            f"probabilities without their last axis, and not {list(labels.shape)}"
        )
    return nll(probabilities, labels, reduction, ignoreIndex, inputIsLogProbability)


@graphcore("Ctc")
def ctc_loss(
    node: Node,
    log_probabilities: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    reduction: str = "Mean",
    blank: int = 0,
    outDataType: int = 0,
    zeroInfinity: int = 0,
) -> Tensor:
    """`log_probabilities` is [time, batch, classes]. The mean is per target symbol."""
    if log_probabilities.ndim != 3 or targets.ndim != 2:
        raise Error("it takes log probabilities of rank 3 and targets of rank 2")
    if not all(is_integer(each.dtype) for each in (targets, input_lengths, target_lengths)):
        raise Error("its targets and both lengths must be integers")
    if not 0 <= blank < (classes := log_probabilities.shape[2]):
        raise Error(f"blank must be one of the {classes} classes, not {blank}")
    symbols, steps, lengths = (
        jnp.asarray(each).astype(np.int32) for each in (targets, input_lengths, target_lengths)
    )
    likelihood = jax.vmap(_alignments, (1, 0, 0, 0, None))(
        widened(log_probabilities), symbols, steps, lengths, blank
    )
    losses = jnp.where(likelihood > _IMPOSSIBLE / 2, -likelihood, 0 if zeroInfinity else np.inf)
    if reduction == "Mean":
        losses = losses / jnp.maximum(lengths, 1)
    dtype = node.dtype(outDataType) if outDataType else log_probabilities.dtype
    return _reduced(losses, reduction).astype(dtype)


def _alignments(
    scores: Tensor, target: Tensor, steps: Tensor, length: Tensor, blank: int
) -> Tensor:
    """The log of the total probability of the paths that spell `target`."""
    symbols = jnp.full(2 * len(target) + 1, blank, np.int32).at[1::2].set(target)
    places = jnp.arange(len(symbols))
    may_skip = symbols != jnp.roll(symbols, 2)

    def moved(paths: Tensor, by: int) -> Tensor:
        return jnp.where(places >= by, jnp.roll(paths, by), _IMPOSSIBLE)

    def step(paths: Tensor, now: Tensor) -> tuple[Tensor, None]:
        time, emitted = now
        skipped = jnp.where(may_skip, moved(paths, 2), _IMPOSSIBLE)
        reached = jax.nn.logsumexp(jnp.stack([paths, moved(paths, 1), skipped]), 0) + emitted
        return jnp.where(time < steps, reached, paths), None

    start = jnp.where(places == 0, 0, _IMPOSSIBLE).astype(scores.dtype)
    emissions = jnp.take(scores, symbols, 1, mode="clip")
    paths, _ = lax.scan(step, start, (jnp.arange(len(scores)), emissions))
    is_end = (places == 2 * length) | (places == 2 * length - 1)
    return jax.nn.logsumexp(jnp.where(is_end, paths, _IMPOSSIBLE))
