"""Ops that re-index. Those with a trailing underscore give views, which share storage."""

import builtins
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ipusim._graphcore.errors import BadType, BadValue
from ipusim.popxl._checks import check_operands
from ipusim.popxl._kernels import compute, compute_all
from ipusim.popxl._tensor import Tensor

Bound = int | Sequence[int | None] | None


def _rearranged(type: str, function: Any, *tensors: Tensor, view: bool, **arguments: Any) -> Tensor:
    type = f"{type}Inplace" if view else type
    return compute(type, function, *tensors, is_view=view, **arguments)


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    return compute("Identity", lambda x: x, t, result_name=output_name)


rename = identity


def detach(t: Tensor) -> Tensor:
    """`t`, with no gradient through it."""
    return _rearranged("Detach", lax.stop_gradient, t, view=False)


def detach_(t: Tensor) -> Tensor:
    return _rearranged("Detach", lax.stop_gradient, t, view=True)


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """One size may be -1, for whatever is left."""
    return _reshape(t, shape, view=False)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _reshape(t, shape, view=True)


def flatten(t: Tensor) -> Tensor:
    return _reshape(t, (-1,), view=False)


def flatten_(t: Tensor) -> Tensor:
    return _reshape(t, (-1,), view=True)


def _reshape(t: Tensor, shape: Iterable[int], view: bool) -> Tensor:
    check_operands("Reshape", [t])
    sizes = tuple(map(int, shape)) if isinstance(shape, Iterable) else (shape,)
    if sizes.count(-1) > 1 or any(size == 0 or size < -1 for size in sizes):
        raise BadValue(f"The shape {sizes} must hold positive sizes, and at most one -1.")
    sizes = tuple(t.nelms // -math.prod(sizes) if size == -1 else size for size in sizes)
    return _rearranged("Reshape", lambda x, sizes: x.reshape(sizes), t, sizes=sizes, view=view)


def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    check_operands("Squeeze", [t])
    units = [axis for axis, size in enumerate(t.shape) if size == 1]
    chosen = units if axes is None else [axis + t.rank if axis < 0 else axis for axis in axes]
    if len(set(chosen)) < len(chosen) or not set(chosen) <= set(units):
        raise BadValue(f"Cannot squeeze {axes} of {t}: name axes of length 1, each once.")
    return _reshape(t, [size for axis, size in enumerate(t.shape) if axis not in chosen], False)


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """By default the axes are reversed."""
    return _transpose(t, permutation, view=False)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    return _transpose(t, permutation, view=True)


def _transpose(t: Tensor, permutation: Iterable[int] | None, view: bool) -> Tensor:
    check_operands("Transpose", [t])
    axes = tuple(range(t.rank)[::-1] if permutation is None else permutation)
    if any(not -t.rank <= axis < t.rank for axis in axes):
        raise BadValue(f"The permutation {axes} names an axis beyond the rank of {t}.")
    return _rearranged("Transpose", jnp.transpose, t, axes=axes, view=view)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat(list(ts), axis, view=False)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """A view of all the operands."""
    return _concat(list(ts), axis, view=True)


def _concat(ts: list[Tensor], axis: int, view: bool) -> Tensor:
    check_operands("Concat", ts)
    if len({t.dtype for t in ts}) > 1:
        raise BadType(f"The tensors of a concat must have one dtype, but are {ts}.")
    return _rearranged(
        "Concat", lambda *xs, axis: jnp.concat(xs, axis=axis), *ts, axis=axis, view=view
    )


def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """An integer is the number of equal parts, and a list gives their sizes."""
    check_operands("Split", [t])
    axis = checked_axis(t.rank, axis)
    if not isinstance(splits, Iterable):
        if splits < 1 or t.shape[axis] % splits:
            raise BadValue(f"Axis {axis} of {t} does not split into {splits} equal parts.")
        splits = [t.shape[axis] // splits] * splits
    return compute_all("Split", _parts, t, sizes=list(splits), axis=axis)


def _parts(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"the sizes {sizes} do not add up to {x.shape[axis]}")
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in ends]


def slice(
    t: Tensor, start: Bound = None, stop: Bound = None, step: Bound = None, axis: Bound = None
) -> Tensor:
    """Python's slicing. Each argument is an integer or a list, by default for the leading axes."""
    return _slice(t, start, stop, step, axis, view=False)


def slice_(
    t: Tensor, start: Bound = None, stop: Bound = None, step: Bound = None, axis: Bound = None
) -> Tensor:
    return _slice(t, start, stop, step, axis, view=True)


def _slice(t: Tensor, *given: Bound, view: bool) -> Tensor:
    check_operands("Slice", [t])
    if all(bound is None for bound in given[:3]):
        return t
    lists = [x if x is None else list(x) if isinstance(x, Iterable) else [x] for x in given]
    count, *other_counts = {len(x) for x in lists if x is not None}
    if other_counts:
        raise BadValue(f"start, stop, step and axis must have one length, but are {given}.")
    starts, stops, steps, axes = ([None] * count if x is None else x for x in lists)
    if 0 in steps:
        raise BadValue("The step of a slice cannot be 0.")
    ranges = [range(size) for size in t.shape]
    for position, axis in enumerate(axes):
        axis = checked_axis(t.rank, position if axis is None else axis)
        bounds = builtins.slice(starts[position], stops[position], steps[position])
        ranges[axis] = ranges[axis][bounds]
    triples = [(r[0], r[-1], r.step) if r else (0, -1, 1) for r in ranges]
    return _rearranged("Slice", _sliced, t, triples=triples, view=view)


def _sliced(x: Array, triples: Sequence[tuple[int, int, int]]) -> Array:
    """Each triple is an axis's first index, last index and step."""
    bounds = [(a, b + 1, step) if step > 0 else (b, a + 1, -step) for a, b, step in triples]
    backwards = [axis for axis, (_, _, step) in enumerate(triples) if step < 0]
    y = lax.slice(x, *zip(*bounds, strict=True)) if bounds else x
    return lax.rev(y, backwards) if backwards else y


def subsample(t: Tensor, strides: int | Sequence[int]) -> Tensor:
    """Every `strides[i]`-th element along axis i."""
    check_operands("Subsample", [t])
    strides = list(strides) if isinstance(strides, Iterable) else [strides]
    if len(strides) > t.rank:
        raise BadValue(f"{t} has too few axes for the strides {strides}.")
    return slice(t, step=strides)


def checked_axis(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise BadValue(f"A tensor of rank {rank} has no axis {axis}.")
    return axis % rank
