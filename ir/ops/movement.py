"""Ops that move or re-index elements without arithmetic."""

import math

import numpy as np

from ipusim.ir.graph import Shape, Spec
from ipusim.ir.ops.registry import Family, define, require, require_axes, without

define("identity", Family.VIEW)(lambda x: x)
define("stop_gradient", Family.VIEW)(lambda x: x)


@define("reshape", Family.VIEW)
def _reshape(x: Spec, *, shape: Shape) -> Spec:
    fits = math.prod(shape) == math.prod(x.shape) and min(shape, default=0) >= 0
    require(fits, f"cannot take the shape {shape}")
    return Spec(shape, x.dtype)


@define("transpose", Family.VIEW)
def _transpose(x: Spec, *, permutation: Shape) -> Spec:
    require(sorted(permutation) == list(range(len(x.shape))), f"bad permutation {permutation}")
    return Spec(tuple(x.shape[axis] for axis in permutation), x.dtype)


@define("broadcast", Family.VIEW)
def _broadcast(x: Spec, *, shape: Shape, axes: Shape) -> Spec:
    """Axis i of the operand becomes axis `axes[i]` of the result."""
    require_axes(axes, len(shape))
    fits = all(size in (1, shape[axis]) for size, axis in zip(x.shape, axes, strict=True))
    require(fits, f"cannot be broadcast to {shape}")
    return Spec(shape, x.dtype)


@define("slice", Family.VIEW)
def _slice(x: Spec, *, starts: Shape, stops: Shape, steps: Shape) -> Spec:
    bounds = list(zip(starts, stops, steps, x.shape, strict=True))
    inside = all(0 <= start <= stop <= size and step > 0 for start, stop, step, size in bounds)
    require(inside, f"{starts} to {stops} by {steps} is out of bounds")
    return Spec(tuple(len(range(*bound[:3])) for bound in bounds), x.dtype)


@define("reverse", Family.VIEW)
def _reverse(x: Spec, *, axes: Shape) -> Spec:
    require_axes(axes, len(x.shape))
    return x


@define("concat", Family.MOVEMENT)
def _concat(*parts: Spec, axis: int) -> Spec:
    first = parts[0]
    require_axes((axis,), len(first.shape))
    others = {(without(part.shape, (axis,)), part.dtype) for part in parts}
    require(len(others) == 1, f"operands must agree in type and in every axis but {axis}")
    length = sum(part.shape[axis] for part in parts)
    return Spec((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)


@define("pad", Family.MOVEMENT)
def _pad(x: Spec, value: Spec, *, padding: tuple[tuple[int, int, int], ...]) -> Spec:
    """`padding` gives the elements before, after and between, for each axis."""
    require(value == ((), x.dtype), "the padding value must be a scalar of the operand's type")
    shape = tuple(
        before + after + size + max(size - 1, 0) * between
        for size, (before, after, between) in zip(x.shape, padding, strict=True)
    )
    require(min(shape, default=0) >= 0, "the padding removes more than there is")
    return Spec(shape, x.dtype)


def _require_window(x: Spec, starts: tuple[Spec, ...], sizes: Shape) -> None:
    scalars = all(start.shape == () and start.dtype.kind in "iu" for start in starts)
    require(scalars and len(starts) == len(x.shape), "needs one integer scalar start an axis")
    fits = all(0 <= size <= whole for size, whole in zip(sizes, x.shape, strict=True))
    require(fits, f"a window of {sizes} does not fit")


@define("dynamic_slice", Family.MOVEMENT)
def _dynamic_slice(x: Spec, *starts: Spec, sizes: Shape) -> Spec:
    """Starts are clamped so that the window lies inside the operand."""
    _require_window(x, starts, sizes)
    return Spec(sizes, x.dtype)


@define("dynamic_update", Family.MOVEMENT)
def _dynamic_update(x: Spec, patch: Spec, *starts: Spec) -> Spec:
    _require_window(x, starts, patch.shape)
    require(patch.dtype == x.dtype, "the patch must have the operand's type")
    return x


@define("iota", Family.MOVEMENT)
def _iota(*, shape: Shape, dtype: np.dtype, axis: int) -> Spec:
    require_axes((axis,), len(shape))
    return Spec(shape, np.dtype(dtype))
