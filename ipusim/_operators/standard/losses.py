"""Classification losses."""

import jax.numpy as jnp

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.standard.indexing import positions
from ipusim._operators.standard.reductions import log_softmax
from ipusim._operators.values import Tensor, widened
from ipusim.ir.errors import Error


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    node: Node,
    log_probabilities: Tensor,
    labels: Tensor,
    class_weights: Tensor = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    x = widened(log_probabilities)
    if labels.shape != x.shape[:1] + x.shape[2:]:
        raise Error(f"labels of shape {labels.shape} do not suit scores of shape {x.shape}")
    counted = jnp.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = positions(node, jnp.where(counted, labels, 0), x.shape[1])
    weights = counted.astype(x.dtype)
    if class_weights is not None:
        weights = weights * jnp.take(widened(class_weights), labels, mode="clip")
    picked = jnp.take_along_axis(x, labels[:, None], 1, mode="clip")[:, 0]
    loss = jnp.where(counted, -picked * weights, 0)
    if reduction not in ("none", "sum", "mean"):
        raise Error(f"reduction is 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction != "none":
        loss = loss.sum() if reduction == "sum" else loss.sum() / weights.sum()
    return loss.astype(log_probabilities.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    node: Node, scores: Tensor, labels: Tensor, class_weights: Tensor = None, **attributes: Tensor
) -> tuple[Tensor, Tensor]:
    log_probabilities = log_softmax(widened(scores), 1)
    loss = negative_log_likelihood(node, log_probabilities, labels, class_weights, **attributes)
    return loss.astype(scores.dtype), log_probabilities.astype(scores.dtype)
