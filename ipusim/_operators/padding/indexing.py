"""The rules for slices, gathers and scatters. Indices count from the end of the real elements."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.padding.shapes import grown
from ipusim._operators.padding.step import Step, rule
from ipusim._operators.padding.values import Sizes, counts_of, filled, is_real, lengths_of, plain
from ipusim._operators.standard.shapes import slice_tensor
from ipusim._operators.values import Tensor, Value, narrow, normalize_axis


@rule("Slice")
def slice_real(
    step: Step, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    (firsts, actual_firsts), (lasts, actual_lasts) = step.sizes(starts), step.sizes(ends)
    axes = range(len(firsts)) if axes is None else step.static(axes)
    strides = [1] * len(axes) if steps is None else step.static(steps)
    counts, y = counts_of(x), narrow(plain(x))
    for at, (axis, start, end, stride) in enumerate(zip(axes, firsts, lasts, strides, strict=True)):
        first, last, size = actual_firsts[at], actual_lasts[at], x.shape[axis]
        if counts[axis] is None and first is None and last is None:
            y = slice_tensor(step.node, y, start, end, axis, stride)
            continue
        start, end = (max(-size - 1, min(each, size)) for each in (start, end))
        begins_at = start if first is None and start >= 0 else 0
        may_wrap = end < 0 or (isinstance(ends, Sizes) and ends.low.ravel()[at] < 0)
        widest = range(begins_at, size if may_wrap else end) if stride > 0 else range(size)
        length, backwards = lengths_of(x)[axis], int(stride < 0)
        first = _clamped(start if first is None else first, length, 0, length - backwards)
        last = _clamped(end if last is None else last, length, -backwards, length - backwards)
        stride = max(-size - 1, min(stride, size + 1))
        counts[axis] = jnp.maximum(-((first - last) // stride), 0)
        places = first + stride * jnp.arange(len(widest[:: abs(stride)]))
        y = jnp.take(y, places, axis, mode="clip")
    return step.padded(y, counts)


def _clamped(index: Tensor, length: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return jnp.clip(jnp.where(index < 0, index + length, index), low, high)


def _resolved(step: Step, indices: Value, lengths: Any) -> Tensor:
    """Checked against the true `lengths`, none negative, and zero in the padding."""
    given, lengths = narrow(filled(indices, 0)), jnp.asarray(lengths)
    is_inside = (given >= -lengths) & (given < lengths)
    step.require(is_inside | ~is_real(indices), "an index is out of range")
    return jnp.where(given < 0, given + lengths, given)


def _resolved_tuples(step: Step, indices: Value, lengths: list[Tensor]) -> Tensor:
    if counts_of(indices)[-1] is not None:
        step.refuse()
    return _resolved(step, indices, lengths[: indices.shape[-1]])


@rule("Gather")
def gather(step: Step, x: Value, indices: Value, *, axis: int = 0) -> list[Value]:
    axis, counts = normalize_axis(axis, x.ndim), counts_of(x)
    counts[axis : axis + 1] = counts_of(indices)
    return step.run(counts, x, _resolved(step, indices, lengths_of(x)[axis]))


@rule("GatherND")
def gather_nd(step: Step, x: Value, indices: Value, *, batch_dims: int = 0) -> list[Value]:
    operands = [x, indices]
    for axis in range(batch_dims):
        step.agreed(operands, {0: axis, 1: axis})
    x, indices = operands
    counts = [*counts_of(indices)[:-1], *counts_of(x)[batch_dims + indices.shape[-1] :]]
    return step.run(counts, x, _resolved_tuples(step, indices, lengths_of(x)[batch_dims:]))


def _resolved_elements(step: Step, x: Value, indices: Value, axis: int) -> Tensor:
    for each, (have, need) in enumerate(zip(lengths_of(x), lengths_of(indices), strict=True)):
        if each != axis:
            step.require(need <= have, "its indices are longer than its data")
    return _resolved(step, indices, lengths_of(x)[axis])


@rule("GatherElements")
def gather_elements(step: Step, x: Value, indices: Value, *, axis: int = 0) -> list[Value]:
    places = _resolved_elements(step, x, indices, normalize_axis(axis, x.ndim))
    return step.run(counts_of(indices), x, places)


@rule("ScatterND")
def scatter_nd(step: Step, *inputs: Value, reduction: str = "none") -> Value:
    operands, (*rows, depth) = list(inputs), inputs[1].shape
    for axis in range(inputs[2].ndim):
        other = {1: axis} if axis < len(rows) else {0: depth + axis - len(rows)}
        step.agreed(operands, {**other, 2: axis})
    x, indices, updates = operands
    places = _resolved_tuples(step, indices, lengths_of(x))
    spare = np.array([x.shape[0]] + [0] * (depth - 1), np.int32)
    return _scattered(step, x, 0, jnp.where(is_real(indices), places, spare), updates)


@rule("Scatter", "ScatterElements")
def scatter_elements(step: Step, *inputs: Value, axis: int = 0, reduction: str = "none") -> Value:
    operands, axis = list(inputs), normalize_axis(axis, inputs[0].ndim)
    for each in range(inputs[0].ndim):
        step.agreed(operands, {1: each, 2: each})
    x, indices, updates = operands
    places = _resolved_elements(step, x, indices, axis)
    return _scattered(step, x, axis, jnp.where(is_real(indices), places, x.shape[axis]), updates)


def _scattered(step: Step, x: Value, axis: int, places: Tensor, updates: Value) -> Value:
    """The padding is written to one more slice along `axis`, which is then dropped."""
    longer = [size + (each == axis) for each, size in enumerate(x.shape)]
    (y,) = step.operate([grown(narrow(filled(x, 0)), longer), places, filled(updates, 0)])
    return step.padded(lax.slice_in_dim(y, 0, x.shape[axis], axis=axis), counts_of(x))
