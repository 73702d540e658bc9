"""Operators whose results have as many entries as the data selects.

Each computes as many as there could be, and a count. Of constants the count is known while
compiling, and otherwise the result is `Padded`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.errors import DataDependentError, describe_node
from ipusim._operators.node import Node
from ipusim._operators.padding.values import Origin, Padded, places_of
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, Value, narrow, normalize_axis, on_host, widened
from ipusim.ir.errors import Error

SELECTIONS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


class _Selection:
    """Runs `find(*operands)`, which gives the count and then the `results`."""

    def __init__(
        self, node: Node, find: Callable[..., Sequence[Tensor]], *operands: Tensor
    ) -> None:
        self._origin = Origin(describe_node(node.proto), operands)
        if node.evaluator.provenance.is_constant(list(operands)):
            known = node.host_value(list(operands))
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                self._count, *self.results = map(np.asarray, jax.jit(find)(*known))
        elif node.frame.checks is None:  # following the padding takes checks at run time
            raise DataDependentError(
                "its output has a data-dependent shape, which only `run` of a model from "
                "ipusim.load can give"
            )
        else:
            self._count, *self.results = find(*narrow(list(operands)))

    def cut(self, x: Tensor, axis: int = 0) -> Value:
        """`x`, of which only the selected entries along `axis` are real."""
        if on_host(self._count):
            return x[(slice(None),) * axis + (slice(int(self._count)),)]
        counts = [self._count if each == axis else None for each in range(x.ndim)]
        return Padded(x, self._origin, counts)


@operator("NonZero", narrows=False)
def non_zero(node: Node, x: Tensor) -> Value:
    def find(x: Tensor) -> Sequence[Tensor]:
        places, count = places_of(x != 0)
        return count, jnp.stack(jnp.unravel_index(places, x.shape or (1,)))

    selection = _Selection(node, find, x)
    return selection.cut(selection.results[0], 1)


@operator("Compress", narrows=False)
def compress(node: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    length = x.shape[axis]
    selection = _Selection(node, lambda mask: places_of(mask[:length])[::-1], condition)
    (places,) = selection.results
    if not on_host(places):
        return selection.cut(jnp.take(narrow(x), places, axis, mode="clip"), axis)
    return (np if on_host(x) else jnp).take(x, selection.cut(places), axis, mode="clip")


@operator("Unique", narrows=False)
def unique(node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    along = 0 if axis is None else normalize_axis(axis, x.ndim)

    def find(x: Tensor) -> Sequence[Tensor]:
        x = x.ravel() if axis is None else x
        size = x.shape[along]
        if not size:
            return jnp.zeros((), int), x, *[jnp.zeros(0, int)] * 3
        _, firsts, inverse, counts = jnp.unique(x, True, True, True, along, size=size)
        if not sorted:
            order = jnp.argsort(jnp.where(counts > 0, firsts, size))
            firsts, inverse, counts = firsts[order], jnp.argsort(order)[inverse], counts[order]
        values = jnp.take(x, firsts, along, mode="clip")
        return jnp.sum(counts > 0), values, firsts, inverse.ravel(), counts

    selection = _Selection(node, find, x)
    values, firsts, inverse, counts = selection.results
    return selection.cut(values, along), selection.cut(firsts), inverse, selection.cut(counts)


@operator("NonMaxSuppression", static=["most"])
def suppress(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor = None,
    overlap: Tensor = None,
    threshold: Tensor = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise Error(f"boxes of shape {boxes.shape} do not suit scores of shape {scores.shape}")
    rounds = 0 if most is None else min(most.item(), scores.shape[2])
    if rounds < 1 or not scores.size:
        return np.zeros((0, 3), np.int64)
    overlap = np.float32(0) if overlap is None else overlap
    node.require((overlap >= 0) & (overlap <= 1), "its iou_threshold must lie between 0 and 1")

    def find(boxes: Tensor, scores: Tensor, overlap: Tensor, threshold: Tensor) -> Sequence[Tensor]:
        first, second = jnp.split(widened(boxes), 2, -1)
        if center_point_box:
            low, high = first - second / 2, first + second / 2
        else:
            low, high = jnp.minimum(first, second), jnp.maximum(first, second)
        alive = ~jnp.isnan(scores) if threshold is None else scores > threshold.reshape(())
        picks = _greedy_picks(low, high, scores, alive, overlap.reshape(()), rounds)
        places, count = places_of(picks >= 0)
        sample, kind, _ = jnp.unravel_index(places, picks.shape)
        return count, jnp.stack([sample, kind, picks.ravel()[places]], 1)

    selection = _Selection(node, find, boxes, scores, overlap, threshold)
    return selection.cut(selection.results[0])


def _greedy_picks(
    low: Tensor, high: Tensor, scores: Tensor, alive: Tensor, overlap: Tensor, rounds: int
) -> Tensor:
    """[batch, classes, rounds]: the box that each round takes, or -1 once none is left."""
    low, high = (jnp.moveaxis(corner, 2, 0)[:, :, None] for corner in (low, high))
    areas = jnp.prod(high - low, 0)

    def take_best(alive: Tensor) -> tuple[Tensor, Tensor]:
        best = jnp.where(alive, scores, -np.inf).max(2, keepdims=True)
        pick = jnp.argmax(alive & (scores == best), 2, keepdims=True)
        own_low, own_high = (
            jnp.take_along_axis(x, pick[None], 3, mode="clip") for x in (low, high)
        )
        sides = jnp.maximum(jnp.minimum(high, own_high) - jnp.maximum(low, own_low), 0)
        shared = sides[0] * sides[1]
        union = areas + jnp.prod(own_high - own_low, 0) - shared
        covered = (shared > 0) & (shared / jnp.where(shared > 0, union, 1) > overlap)
        survivors = alive & ~covered & (jnp.arange(scores.shape[2]) != pick)
        return survivors, jnp.where(alive.any(2), pick[..., 0], -1)

    def rest(alive: Tensor) -> tuple[Tensor, Tensor]:
        return alive, jnp.full(scores.shape[:2], -1, int)

    def one_round(alive: Tensor, _: Any) -> tuple[Tensor, Tensor]:
        # Files often set no limit, and the host need not work through the empty rounds.
        return lax.cond(alive.any(), take_best, rest, alive)

    return jnp.moveaxis(lax.scan(one_round, alive, length=rounds)[1], 0, 2)
