"""Checks a prepared step against the same step in plain JAX, with no pass applied."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.batches import BatchSplit
from ipusim._frontends.jax.micro_batches import Forward, in_parts, micro_batch_shares, trace_forward
from ipusim._frontends.jax.objective import Objective, TrainState
from ipusim._frontends.jax.step import STEP_GRADIENTS, StepResult
from ipusim._tracing.collectives import REPLICA_AXIS
from ipusim._tracing.values import from_ir, leaf_names, to_ir
from ipusim.ir.errors import Error
from ipusim.lowering.xla.collectives import FOLD_AXIS, Replicas
from ipusim.lowering.xla.evaluate import Evaluator


class VerificationError(Error):
    """A transformed step differs from the untransformed one, first at `tensor`."""

    def __init__(self, message: str, tensor: str = "") -> None:
        super().__init__(message)
        self.tensor = tensor


@dataclass(frozen=True)
class Verification:
    """What `Trainer.verify` compared. Differences are relative to a tensor's largest value."""

    tensors: int
    largest_difference: float

    def __str__(self) -> str:
        return (
            f"{self.tensors} tensors agree; the largest difference is {self.largest_difference:.1e}"
        )


def gradient_anchors(objective: Objective, params: Any) -> list[str]:
    return [STEP_GRADIENTS + name for name in leaf_names(objective.trainable(params))]


def compare(
    objective: Objective,
    split: BatchSplit,
    state: TrainState,
    batch: Any,
    result: StepResult,
    tolerance: float,
) -> Verification:
    result = jax.device_get(result._replace(state=jax.tree.map(to_ir, result.state)))
    weights = jax.tree.leaves(objective.trainable(state.params))
    names = gradient_anchors(objective, state.params)
    parts = (in_parts(objective, split, batch), micro_batch_shares(objective, split, batch))
    axes = (split.steps, split.micro_batches, split.replicas)
    parts = jax.tree.map(lambda x: x.reshape(*axes, *x.shape[1:]), parts)
    forward = jax.vmap(objective.forward, (None, 0, 0), axis_name=REPLICA_AXIS)
    traced = trace_forward(objective, split, *jax.eval_shape(lambda *xs: xs, state, batch))
    if traced.has_own_draws:  # which the loss function alone would not make
        as_traced = functools.partial(_as_traced, traced, split.replicas)
        forward = jax.vmap(as_traced, (None, 0, 0), axis_name=FOLD_AXIS)
    micro_batch = jax.jit(functools.partial(_micro_batch, objective, forward, split.replicas))

    losses, gradients = [], []
    for step in range(split.steps):
        loss, total = (
            0.0,
            [jnp.zeros(w.shape, jnp.promote_types(w.dtype, jnp.float32)) for w in weights],
        )
        for index in range(split.micro_batches):
            data, shares = jax.tree.map(lambda x, at=(step, index): x[at], parts)
            part_loss, partials, state = micro_batch(state, data, shares, index)
            loss, total = loss + part_loss, list(map(jnp.add, total, partials))
        actual = [
            result.anchors[name].reshape(split.steps, split.replicas, *w.shape)[step, 0]
            for name, w in zip(names, weights, strict=True)
        ]
        losses.append(loss)
        # Noise is judged against the largest gradient, since some are zero but for rounding.
        floor = 1e-2 * max(float(jnp.abs(g).max(initial=0)) for g in total)
        for name, a, b in zip(names, actual, total, strict=True):
            gradients.append((f"gradient of {name.removeprefix(STEP_GRADIENTS)}", a, b, floor))
        # From the gradients just checked: Adam would blow up their rounding where they are tiny.
        is_whole = split.parts_of_step == 1
        whole = jax.tree.map(lambda x: x[0], data) if is_whole else None
        state = jax.jit(objective.update)(state, actual, loss, whole)

    leaves = (jax.tree.leaves(result.state), map(to_ir, jax.tree.leaves(state)))
    states = [(*each, 0.0) for each in zip(leaf_names(state), *leaves, strict=True)]
    checks = [("loss", result.loss, np.mean(losses), 0.0), *gradients, *states]
    return Verification(len(checks), max(_difference(*check, tolerance) for check in checks))


def _as_traced(traced: Forward, replicas: int, state: TrainState, data: Any, part: Any) -> Any:
    values = [*map(to_ir, jax.tree.leaves((state, data))), part // replicas]
    outputs = Evaluator(Replicas(folded=replicas).rules()).run(traced.graph, values)
    types, tree = jax.tree.flatten(traced.results)
    loss, _, model_state, aux = jax.tree.unflatten(tree, map(from_ir, outputs, types))
    return loss, model_state, aux


def _combined(x: jax.Array) -> jax.Array:
    """One value of the model state from those of all replicas."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        even = x.min(0) & ~jnp.ones((), x.dtype)  # so that ties round the same way above it
        return even + jnp.round((x - even).mean(0)).astype(x.dtype)
    if x.dtype == bool:
        return x.any(0)
    return x.mean(0) if jnp.issubdtype(x.dtype, jnp.inexact) else x[0]


def _micro_batch(
    objective: Objective,
    forward: Callable[..., Any],
    replicas: int,
    state: TrainState,
    data: Any,
    shares: Any,
    index: Any,
) -> tuple[Any, list[Any], TrainState]:
    def total_loss(weights: Any) -> Any:
        moved = dataclasses.replace(state, params=objective.with_trained(state.params, weights))
        numbers = index * replicas + jnp.arange(replicas)
        # A micro-batch of no weight may give 0 / 0, so it borrows the heaviest one's data.
        rows = jnp.where(shares == 0, shares.argmax(), jnp.arange(replicas))
        losses, model_state, _ = forward(moved, jax.tree.map(lambda x: x[rows], data), numbers)
        loss = (losses * shares).sum()
        return loss * objective.scale(state), (loss, model_state)

    gradients, (loss, model_state) = jax.grad(total_loss, has_aux=True)(
        objective.trainable(state.params)
    )
    loss, gradients = jax.tree.map(lambda x: jnp.where(shares.any(), x, 0), (loss, gradients))
    model_state = jax.tree.map(_combined, model_state)
    return loss, jax.tree.leaves(gradients), dataclasses.replace(state, model_state=model_state)


def _difference(name: str, actual: Any, expected: Any, floor: float, tolerance: float) -> float:
    actual, expected = (np.asarray(x).astype(complex) for x in (actual, expected))
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if same.all():
        return 0.0
    size = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), floor, 1e-30)
    difference = float(np.abs(actual[~same] - expected[~same]).max() / size)
    if not difference <= tolerance:
        raise VerificationError(
            f"The first tensor that differs from the untransformed program is the {name}: by "
            f"{difference:.2g} of its largest value, where {tolerance:.2g} is allowed. Turn "
            "options and passes off one at a time to find the cause, or raise `tolerance`.",
            name,
        )
    return difference
