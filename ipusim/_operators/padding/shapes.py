"""The rules for nodes that make tensors or rearrange them."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.padding.step import Step, rule
from ipusim._operators.padding.values import (
    Padded,
    Sizes,
    counts_of,
    filled,
    is_real,
    lengths_of,
    places_of,
    plain,
)
from ipusim._operators.values import Tensor, Value, narrow, normalize_axis


def broadcast_counts(step: Step, operands: list[Value]) -> list[Tensor | None]:
    """The counts of what `operands` broadcast to. They are cut to one bound, in place."""
    given = {at: x for at, x in enumerate(operands) if x is not None}
    counts = []
    for axis in range(-max(x.ndim for x in given.values()), 0):
        having = (at for at, x in given.items() if x.ndim >= -axis)
        long = (
            at
            for at in having
            if given[at].shape[axis] != 1 or counts_of(given[at])[axis] is not None
        )
        counts.append(step.agreed(operands, {at: given[at].ndim + axis for at in long}))
    return counts


def grown(x: Tensor, shape: Sequence[int]) -> Tensor:
    widths = [(0, int(new) - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), widths)


def _shaped(step: Step, shape: Value) -> tuple[np.ndarray, list[Tensor | None]]:
    bounds, counts = step.sizes(shape)
    if isinstance(shape, Sizes) and (shape.low < 0).any():
        step.require((shape.data >= 0) | (shape.low == shape.high), "a size is negative")
    return np.array(bounds, np.int64), counts


@rule("ConstantOfShape")
def constant_of_shape(step: Step, shape: Value, **attributes: Any) -> list[Value]:
    bounds, counts = _shaped(step, shape)
    (y,) = step.operate([bounds])
    return [step.padded(jnp.asarray(narrow(y)), counts)]


@rule("Range")
def arange(step: Step, start: Value, limit: Value, delta: Value) -> Value:
    (first,), (stride,), ((most,), _) = step.static(start), step.static(delta), step.sizes(limit)
    if stride < 1:
        step.refuse()
    count = jnp.maximum(-((first - limit.data.reshape(())) // stride), 0)
    return step.padded(jnp.arange(first, max(first, most), stride, limit.dtype), [count])


@rule("Expand")
def expand(step: Step, x: Value, shape: Value) -> Value:
    is_known = isinstance(shape, Sizes) or step.node.evaluator.provenance.is_constant(shape)
    if not (is_known or isinstance(shape, Padded)) and shape.shape == (x.ndim,):
        # PyTorch counts a mask again to assign through it, which changes no shape.
        is_same = (shape == jnp.array(lengths_of(x))) | (shape == 1)
        step.require(is_same, "it expands to a data-dependent shape that has no known bound")
        return x
    bounds, counts = _shaped(step, shape)
    operands = [x, step.padded(jnp.zeros(step.node.allocate(bounds.tolist()), bool), counts)]
    counts = broadcast_counts(step, operands)
    return step.padded(jnp.broadcast_arrays(*(narrow(plain(x)) for x in operands))[0], counts)


@rule("Tile")
def tile(step: Step, x: Value, repeats: Value) -> list[Value]:
    times = step.static(repeats)
    if any(n is not None and each != 1 for n, each in zip(counts_of(x), times, strict=True)):
        step.refuse()
    return step.run(counts_of(x), x, repeats)


@rule("Transpose")
def transpose(step: Step, x: Value, *, perm: list[int] | None = None) -> list[Value]:
    return step.run([x.counts[axis] for axis in perm or reversed(range(x.ndim))], x)


def _axes(step: Step, axes: Any, rank: int) -> list[int]:
    return sorted(normalize_axis(axis, rank) for axis in step.static(axes))


@rule("Unsqueeze")
def unsqueeze(step: Step, x: Value, axes: Any) -> Value:
    counts, added = counts_of(x), _axes(step, axes, x.ndim + len(step.static(axes)))
    for axis in added:
        counts.insert(axis, None)
    return step.padded(jnp.expand_dims(x.data, added), counts)


@rule("Squeeze")
def squeeze(step: Step, x: Value, axes: Any = None) -> Value:
    counts, y = counts_of(x), plain(x)
    removed = [] if axes is None else _axes(step, axes, x.ndim)
    if not removed:
        removed = [axis for axis, n in enumerate(counts) if n is None and x.shape[axis] == 1]
        for count in x.counts:
            if count is not None:
                step.require(count != 1, "it names no axes, and so would remove one more")
    for axis in reversed(removed):
        step.require(lengths_of(x)[axis] == 1, f"the length of axis {axis} is not 1")
        y = lax.index_in_dim(y, 0, axis, keepdims=False)
        del counts[axis]
    return step.padded(y, counts)


@rule("Flatten")
def flatten(step: Step, x: Value, *, axis: int = 1) -> Value:
    parts = slice(None, axis), slice(axis, None)
    counts = [
        math.prod(lengths_of(x)[part]) if any(n is not None for n in x.counts[part]) else None
        for part in parts
    ]
    return _rearranged(step, x, [math.prod(x.shape[part]) for part in parts], counts)


@rule("Reshape")
def reshape(step: Step, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    bounds, counts = step.sizes(shape)
    for axis, size in enumerate(bounds):
        if size == 0 and counts[axis] is None and not allowzero:
            bounds[axis], counts[axis] = x.shape[axis], counts_of(x)[axis]
    total = math.prod(lengths_of(x))
    if -1 in bounds:
        axis, others = bounds.index(-1), max(-math.prod(bounds), 1)
        if all(n is None for n in counts):
            bounds[axis], counts[axis] = x.size // others, total // others
        elif _is_one_count(x, counts, bounds):
            bounds[axis] = x.size // others
        else:
            step.refuse()
    lengths = [size if n is None else n for size, n in zip(bounds, counts, strict=True)]
    step.require(math.prod(lengths) == total, "the new shape has another number of elements")
    return _rearranged(step, x, bounds, counts)


def _is_one_count(x: Value, counts: Sequence[Tensor | None], bounds: Sequence[int]) -> bool:
    """Whether the same bounds vary before and after, so that what is left over is fixed."""
    sides = (x.shape, counts_of(x)), (bounds, counts)
    old, new = ([size for size, n in zip(*side, strict=True) if n is not None] for side in sides)
    return math.prod(old) == math.prod(new)


def _rearranged(step: Step, x: Value, shape: list[int], counts: list[Tensor | None]) -> Value:
    """The real elements of `x`, in their order, as those of another shape."""

    def blocks(shape: Sequence[int], counts: Sequence[Tensor | None]) -> int | None:
        """How many equal runs of real elements there are, if only one axis is padded."""
        axes = [axis for axis, n in enumerate(counts) if n is not None]
        return math.prod(shape[: axes[0]]) if len(axes) == 1 else None

    data, runs = narrow(plain(x)), blocks(shape, counts)
    if x.size == math.prod(shape) and runs is not None and runs == blocks(x.shape, counts_of(x)):
        return step.padded(jnp.reshape(data, shape), counts)
    target = step.padded(jnp.zeros(step.node.allocate(shape), x.dtype), counts)
    if not x.size:
        return target
    sources, _ = places_of(jnp.broadcast_to(is_real(x), x.shape))
    order = jnp.cumsum(jnp.broadcast_to(is_real(target), shape)) - 1
    picked = jnp.take(data, jnp.take(sources, order, mode="clip"), mode="clip")
    return step.padded(picked.reshape(shape), counts)


@rule("Split")
def split_tensor(
    step: Step, x: Value, *split: Value, axis: int = 0, **attributes: Any
) -> list[Value]:
    if counts_of(x)[axis] is not None or any(isinstance(each, Sizes) for each in split):
        step.refuse()
    return step.run(counts_of(x), x, *split)


@rule("Concat")
def concat(step: Step, *inputs: Value, axis: int = 1) -> Value:
    parts = [x for x in inputs if isinstance(x, Padded) or x.shape != (0,)]
    axis = normalize_axis(axis, parts[0].ndim)
    counts = [
        None if each == axis else step.agreed(parts, dict.fromkeys(range(len(parts)), each))
        for each in range(parts[0].ndim)
    ]
    y = jnp.concatenate([narrow(plain(x)) for x in parts], axis)
    if any(counts_of(x)[axis] is not None for x in parts):
        real = [jnp.arange(x.shape[axis]) < lengths_of(x)[axis] for x in parts]
        places, counts[axis] = places_of(jnp.concatenate(real))
        y = jnp.take(y, places, axis, mode="clip")
    return step.padded(y, counts)


@rule("Pad")
def pad(
    step: Step, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    """Adds to the end of a padded axis, as a detector fills its result up to a fixed length."""
    bounds, amounts = step.sizes(pads)
    listed = (
        range(x.ndim) if axes is None else [normalize_axis(a, x.ndim) for a in step.static(axes)]
    )
    filler = jnp.reshape(
        0 if value is None or not np.size(plain(value)) else narrow(plain(value)), ()
    )
    counts, widths, ends = counts_of(x), [(0, 0, 0)] * x.ndim, len(listed)
    if mode != "constant" or any(n is not None for n in amounts[:ends]) or min(bounds) < 0:
        step.refuse()
    for axis, before, after, actual in zip(
        listed, bounds[:ends], bounds[ends:], amounts[ends:], strict=True
    ):
        widths[axis] = (before, after, 0)
        if counts[axis] is not None or actual is not None:
            counts[axis] = before + lengths_of(x)[axis] + (after if actual is None else actual)
    return step.padded(
        lax.pad(narrow(filled(x, filler)), filler.astype(plain(narrow(x)).dtype), widths), counts
    )
