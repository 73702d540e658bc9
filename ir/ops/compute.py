"""Ops that the IPU plans whole: reductions, matmul, convolution and pooling."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ipusim.ir.axes import SUM, Axis, Reduce, other_axes
from ipusim.ir.graph import Op, Shape, Spec, Tensor, Trait
from ipusim.ir.ops.elementwise import UFUNCS
from ipusim.ir.ops.registry import Combining, define, require, require_axes, untouched_axes, without

REDUCTIONS = ("add", "square_add", "mul", "max", "min", "log_add", "and", "or")
Padding = tuple[tuple[int, int], ...]


def _kept_axes(x: Tensor, reduced: Shape) -> Iterable[Axis]:
    return (Axis((old,), new) for new, old in enumerate(other_axes(x.rank, reduced)))


@define("reduce", Trait.COMPUTE)
class Reduction(Combining):
    axes: Shape
    op: str = "add"

    def infer(self, x: Spec) -> Spec:
        require(self.op in REDUCTIONS, f"op must be one of {REDUCTIONS}")
        require_axes(self.axes, len(x.shape))
        return Spec(without(x.shape, self.axes), x.dtype)

    def fold(self, x: np.ndarray) -> np.ndarray | None:
        is_plain = self.op in UFUNCS and x.size and x.itemsize != 2  # halves add up in float
        return UFUNCS[self.op].reduce(x, self.axes) if is_plain else None

    def split_axes(self) -> Iterable[Axis]:
        yield from _kept_axes(self.inputs[0], self.axes)
        if self.op != "log_add":
            partial = Reduce(self.op.removeprefix("square_"))
            yield from (Axis((axis,), partial) for axis in self.axes)


@define("arg_reduce", Trait.COMPUTE)
class ArgReduction(Op):
    axis: int
    op: str
    dtype: np.dtype

    def infer(self, x: Spec) -> Spec:
        require(self.op in ("max", "min"), 'op must be "max" or "min"')
        require_axes((self.axis,), len(x.shape))
        return Spec(without(x.shape, (self.axis,)), np.dtype(self.dtype))

    def split_axes(self) -> Iterable[Axis]:
        return _kept_axes(self.inputs[0], (self.axis,))


@define("matmul", Trait.COMPUTE, Trait.PRODUCT, Trait.ARITHMETIC)
class Matmul(Op):
    """`lax.dot_general`: the result has the batch axes, then the rest of lhs, then of rhs."""

    contract: tuple[Shape, Shape]
    batch: tuple[Shape, Shape] = ((), ())
    dtype: np.dtype | None = None
    precision: Any = None

    def infer(self, lhs: Spec, rhs: Spec) -> Spec:
        left, right = (self.batch[side] + self.contract[side] for side in (0, 1))
        require_axes(left, len(lhs.shape))
        require_axes(right, len(rhs.shape))
        paired = [lhs.shape[axis] for axis in left]
        require(paired == [rhs.shape[axis] for axis in right], "paired axes differ in length")
        free = (*without(lhs.shape, left), *without(rhs.shape, right))
        shape = (*paired[: len(self.batch[0])], *free)
        return Spec(shape, lhs.dtype if self.dtype is None else np.dtype(self.dtype))

    def free_axes(self, side: int) -> list[int]:
        return other_axes(self.inputs[side].rank, self.contract[side], self.batch[side])

    def split_axes(self) -> Iterable[Axis]:
        kept: list[tuple[int | None, ...]] = list(zip(*self.batch, strict=True))
        kept += [(axis, None) for axis in self.free_axes(0)]
        kept += [(None, axis) for axis in self.free_axes(1)]
        yield from (Axis(places, axis) for axis, places in enumerate(kept))
        yield from (Axis(places, SUM) for places in zip(*self.contract, strict=True))


def window_shape(
    shape: Shape,
    window: Shape,
    strides: Shape,
    padding: Padding,
    input_dilation: Shape,
    window_dilation: Shape,
) -> Shape:
    """How many positions a sliding window takes along each axis."""
    positions = []
    for size, span, stride, pads, spread, gaps in zip(
        shape, window, strides, padding, input_dilation, window_dilation, strict=True
    ):
        require(min(stride, spread, gaps) > 0, "strides and dilations must be positive")
        room = (size and (size - 1) * spread + 1) + sum(pads) - (span and (span - 1) * gaps + 1)
        positions.append(max(room // stride + 1, 0))
    return tuple(positions)


@define("conv", Trait.COMPUTE, Trait.PRODUCT, Trait.ARITHMETIC)
class Conv(Op):
    """`lax.conv_general_dilated`. A spec gives the positions of two axes, then the spatial ones:
    batch and channel for lhs and the result, output and input channel for rhs."""

    lhs_spec: Shape
    rhs_spec: Shape
    out_spec: Shape
    strides: Shape
    padding: Padding
    lhs_dilation: Shape
    rhs_dilation: Shape
    feature_groups: int = 1
    batch_groups: int = 1
    dtype: np.dtype | None = None
    precision: Any = None

    def infer(self, lhs: Spec, rhs: Spec) -> Spec:
        batch, channels, *field = (lhs.shape[axis] for axis in self.lhs_spec)
        filters, depth, *kernel = (rhs.shape[axis] for axis in self.rhs_spec)
        require(channels == depth * self.feature_groups, "input channels do not match the kernel's")
        require(filters % self.feature_groups == 0, "the groups do not divide the output channels")
        geometry = self.strides, self.padding, self.lhs_dilation, self.rhs_dilation
        positions = window_shape(tuple(field), tuple(kernel), *geometry)
        sizes = zip(self.out_spec, (batch // self.batch_groups, filters, *positions), strict=True)
        shape = tuple(size for _, size in sorted(sizes))
        return Spec(shape, lhs.dtype if self.dtype is None else np.dtype(self.dtype))

    def split_axes(self) -> Iterable[Axis]:
        lhs, rhs, out = self.lhs_spec, self.rhs_spec, self.out_spec
        if self.batch_groups == 1:
            yield Axis((lhs[0], None), out[0])
        if self.feature_groups == 1:
            yield Axis((lhs[1], rhs[1]), SUM)  # the samples, when this is a kernel's gradient
            if self.batch_groups == 1:
                yield Axis((None, rhs[0]), out[1])


class Pooling(Op):
    op: str
    window: Shape
    strides: Shape
    padding: Padding

    def _slides_along(self, axis: int) -> bool:
        return (self.window[axis], self.strides[axis]) != (1, 1) or any(self.padding[axis])


@define("pool", Trait.COMPUTE)
class Pool(Pooling, Combining):
    input_dilation: Shape
    window_dilation: Shape

    def infer(self, x: Spec) -> Spec:
        require(self.op in ("add", "max", "min"), 'op must be "add", "max" or "min"')
        geometry = self.strides, self.padding, self.input_dilation, self.window_dilation
        return Spec(window_shape(x.shape, self.window, *geometry), x.dtype)

    def split_axes(self) -> Iterable[Axis]:
        return untouched_axes(self, lambda a: self._slides_along(a) or self.input_dilation[a] != 1)


@define("pool_grad", Trait.COMPUTE, Trait.ARITHMETIC)
class PoolGradient(Pooling):
    """Sends the gradient of each window of a max or min pool to the element that won."""

    def infer(self, gradient: Spec, x: Spec) -> Spec:
        require(self.op in ("max", "min"), 'op must be "max" or "min"')
        return x

    def split_axes(self) -> Iterable[Axis]:
        return untouched_axes(self, self._slides_along, 2)
