"""Ops that move or re-index elements without arithmetic."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ipusim.ir.axes import Axis, other_axes
from ipusim.ir.graph import Op, Shape, Spec, Trait
from ipusim.ir.ops.registry import (
    define,
    elementwise_axes,
    require,
    require_axes,
    untouched_axes,
    without,
)


@define("stop_gradient", Trait.VIEW)
@define("identity", Trait.VIEW, Trait.UNCHANGED)
class Identity(Op):
    def infer(self, x: Spec) -> Spec:
        return x

    def fold(self, x: np.ndarray) -> np.ndarray:
        return x

    def split_axes(self) -> Iterable[Axis]:
        return elementwise_axes(self)


class _ToShape(Op):
    shape: Shape

    def resized(self, operands: Sequence[Spec], results: Sequence[Spec]) -> dict[str, Any]:
        return {"shape": results[0].shape}


@define("reshape", Trait.VIEW)
class Reshape(_ToShape):
    def infer(self, x: Spec) -> Spec:
        fits = math.prod(self.shape) == math.prod(x.shape) and min(self.shape, default=0) >= 0
        require(fits, f"cannot take the shape {self.shape}")
        return Spec(self.shape, x.dtype)

    def fold(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)

    def split_axes(self) -> Iterable[Axis]:
        old, new = self.inputs[0].shape, self.shape
        starts = {math.prod(new[:axis]): axis for axis, length in enumerate(new) if length > 1}
        for axis, length in enumerate(old):
            if length > 1 and math.prod(old[:axis]) in starts:
                yield Axis((axis,), starts[math.prod(old[:axis])])


@define("transpose", Trait.VIEW)
class Transpose(Op):
    permutation: Shape

    @property
    def inverse(self) -> Shape:
        return tuple(map(self.permutation.index, range(len(self.permutation))))

    def infer(self, x: Spec) -> Spec:
        order = self.permutation
        require(sorted(order) == list(range(len(x.shape))), f"bad permutation {order}")
        return Spec(tuple(x.shape[axis] for axis in order), x.dtype)

    def fold(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.permutation)

    def split_axes(self) -> Iterable[Axis]:
        return (Axis((old,), new) for new, old in enumerate(self.permutation))


@define("broadcast", Trait.VIEW)
class Broadcast(_ToShape):
    """Axis i of the operand becomes axis `axes[i]` of the result."""

    axes: Shape

    def infer(self, x: Spec) -> Spec:
        shape = self.shape
        require_axes(self.axes, len(shape))
        fits = all(size in (1, shape[axis]) for size, axis in zip(x.shape, self.axes, strict=True))
        require(fits, f"cannot be broadcast to {shape}")
        return Spec(shape, x.dtype)

    def split_axes(self) -> Iterable[Axis]:
        kept = {new: old for old, new in enumerate(self.axes) if self.inputs[0].shape[old] != 1}
        return (Axis((kept.get(axis),), axis) for axis in range(len(self.shape)))


def _whole_axes(op: Op) -> Iterable[Axis]:
    return untouched_axes(op, lambda axis: op.inputs[0].shape[axis] != op.output.shape[axis])


@define("slice", Trait.VIEW)
class Slice(Op):
    starts: Shape
    stops: Shape
    steps: Shape

    def infer(self, x: Spec) -> Spec:
        bounds = list(zip(self.starts, self.stops, self.steps, x.shape, strict=True))
        inside = all(0 <= start <= stop <= size and step > 0 for start, stop, step, size in bounds)
        require(inside, f"{self.starts} to {self.stops} by {self.steps} is out of bounds")
        return Spec(tuple(len(range(*bound[:3])) for bound in bounds), x.dtype)

    def fold(self, x: np.ndarray) -> np.ndarray:
        return x[tuple(map(slice, self.starts, self.stops, self.steps))]

    def split_axes(self) -> Iterable[Axis]:
        return _whole_axes(self)

    def resized(self, operands: Sequence[Spec], results: Sequence[Spec]) -> dict[str, Any]:
        return {"stops": tuple(map(min, self.stops, operands[0].shape))}


@define("reverse", Trait.VIEW)
class Reverse(Op):
    axes: Shape

    def infer(self, x: Spec) -> Spec:
        require_axes(self.axes, len(x.shape))
        return x

    def fold(self, x: np.ndarray) -> np.ndarray:
        return np.flip(x, self.axes)

    def split_axes(self) -> Iterable[Axis]:
        return untouched_axes(self, lambda axis: axis in self.axes)


@define("concat", Trait.MOVEMENT)
class Concat(Op):
    axis: int

    def infer(self, *parts: Spec) -> Spec:
        first, axis = parts[0], self.axis
        require_axes((axis,), len(first.shape))
        others = {(without(part.shape, (axis,)), part.dtype) for part in parts}
        require(len(others) == 1, f"operands must agree in type and in every axis but {axis}")
        length = sum(part.shape[axis] for part in parts)
        return Spec((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)

    def fold(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)

    def split_axes(self) -> Iterable[Axis]:
        return untouched_axes(self, lambda axis: axis == self.axis, len(self.inputs))


@define("pad", Trait.MOVEMENT)
class Pad(Op):
    padding: tuple[tuple[int, int, int], ...]  # the elements before, after and between, by axis

    def infer(self, x: Spec, value: Spec) -> Spec:
        require(value == ((), x.dtype), "the padding value must be a scalar of the operand's type")
        shape = tuple(
            before + after + size + max(size - 1, 0) * between
            for size, (before, after, between) in zip(x.shape, self.padding, strict=True)
        )
        require(min(shape, default=0) >= 0, "the padding removes more than there is")
        return Spec(shape, x.dtype)

    def split_axes(self) -> Iterable[Axis]:
        return untouched_axes(self, lambda axis: any(self.padding[axis]))


def _require_window(x: Spec, starts: tuple[Spec, ...], sizes: Shape) -> None:
    scalars = all(start.shape == () and start.dtype.kind in "iu" for start in starts)
    require(scalars and len(starts) == len(x.shape), "needs one integer scalar start an axis")
    fits = all(0 <= size <= whole for size, whole in zip(sizes, x.shape, strict=True))
    require(fits, f"a window of {sizes} does not fit")


@define("dynamic_slice", Trait.MOVEMENT)
class DynamicSlice(Op):
    """Starts are clamped so that the window lies inside the operand."""

    sizes: Shape

    def infer(self, x: Spec, *starts: Spec) -> Spec:
        _require_window(x, starts, self.sizes)
        return Spec(self.sizes, x.dtype)

    def split_axes(self) -> Iterable[Axis]:
        return _whole_axes(self)

    def resized(self, operands: Sequence[Spec], results: Sequence[Spec]) -> dict[str, Any]:
        return {"sizes": tuple(map(min, self.sizes, operands[0].shape))}


@define("dynamic_update", Trait.MOVEMENT)
class DynamicUpdate(Op):
    def infer(self, x: Spec, patch: Spec, *starts: Spec) -> Spec:
        _require_window(x, starts, patch.shape)
        require(patch.dtype == x.dtype, "the patch must have the operand's type")
        return x

    def split_axes(self) -> Iterable[Axis]:
        x, patch = self.inputs[:2]
        return untouched_axes(self, lambda axis: patch.shape[axis] != x.shape[axis], 2)

    def overwritable(self) -> list[tuple[int, int]]:
        return [(0, 0)]


@define("iota", Trait.MOVEMENT)
class Iota(_ToShape):
    dtype: np.dtype
    axis: int

    def infer(self) -> Spec:
        require_axes((self.axis,), len(self.shape))
        return Spec(self.shape, np.dtype(self.dtype))

    def split_axes(self) -> Iterable[Axis]:
        return (Axis((), axis) for axis in other_axes(len(self.shape), (self.axis,)))
