"""Winograd's 3 x 3 convolution, which takes a quarter of the multiplications.

Each 6 x 6 patch of the input is transformed, multiplied position by position with the transformed
kernel, and transformed back into 4 x 4 results. The matrices are those of Lavin and Gray (2016).
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.axes import Axis
from ipusim.ir.graph import Op, Spec, Trait
from ipusim.ir.ops.compute import Conv, Padding
from ipusim.ir.ops.registry import define
from ipusim.lowering.xla.compat import fence
from ipusim.lowering.xla.rules import rule

SPAN, _STEP = 6, 4
_PATCH = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = np.array([(6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)]) / 24
_RESULT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))

LEAST_CHANNELS = 48  # with fewer, the transforms cost more than they save
LEAST_SIDE = 20  # smaller maps have large kernels, which would take four times their memory


def pays_off(op: Conv) -> bool:
    x, kernel = op.inputs
    filters, channels, *window = (kernel.shape[axis] for axis in op.rhs_spec)
    ones = {*op.strides, *op.lhs_dilation, *op.rhs_dilation, op.feature_groups, op.batch_groups}
    is_float = x.dtype == kernel.dtype == op.output.dtype == np.float32
    if window != [3, 3] or ones != {1} or not is_float or np.min(op.padding) < 0:
        return False
    side = min(op.output.shape[axis] for axis in op.out_spec[2:])
    return min(filters, channels) >= LEAST_CHANNELS and side >= LEAST_SIDE


def transformed(kernel: Any) -> Any:
    """From (3, 3, channels, filters) to (6, 6, channels, filters), with the columns first."""
    both = np.einsum("ia,jb->jiab", _KERNEL, _KERNEL).reshape(-1, 9).astype(kernel.dtype)
    return (both @ kernel.reshape(9, -1)).reshape(SPAN, SPAN, *kernel.shape[2:])


@define("winograd", Trait.COMPUTE, Trait.PRODUCT, Trait.ARITHMETIC)
class Winograd(Op):
    """Channels last, with a `transformed` kernel."""

    padding: Padding

    def infer(self, x: Spec, kernel: Spec) -> Spec:
        sides = (n + sum(pads) - 2 for n, pads in zip(x.shape[1:3], self.padding, strict=True))
        return Spec((x.shape[0], *sides, kernel.shape[-1]), x.dtype)

    def split_axes(self) -> Iterable[Axis]:
        yield Axis((0, None), 0)


@rule("winograd")
def _winograd(op: Winograd, x: Array, kernel: Array) -> Array:
    samples, height, width, filters = op.output.shape
    (top, bottom), (left, right) = op.padding
    margins = (0, 0), (top, bottom + -height % _STEP), (left, right + -width % _STEP), (0, 0)
    x = _patches(_patches(_written(jnp.pad(x, margins)), 1), 3)
    rows, columns, channels = x.shape[3:]
    products = x.reshape(SPAN * SPAN, -1, channels) @ kernel.reshape(-1, channels, filters)
    y = _written(products).reshape(SPAN, SPAN, samples, rows, columns, filters)
    y = _written(jnp.stack(_mixed(_RESULT, list(y)), 4))
    y = jnp.stack(_mixed(_RESULT, list(y)), 2)
    return y.reshape(samples, rows * _STEP, columns * _STEP, filters)[:, :height, :width]


def _patches(x: Array, axis: int) -> Array:
    """Transformed along one axis. The position in the patch becomes a new first axis."""
    starts = x.shape[axis] - SPAN + 1
    taps = [lax.slice_in_dim(x, n, n + starts, _STEP, axis) for n in range(SPAN)]
    return _written(jnp.stack(_mixed(_PATCH, taps)))


def _mixed(matrix: Sequence[Sequence[int]], parts: Sequence[Array]) -> list[Array]:
    terms = ([x * c for c, x in zip(row, parts, strict=True) if c] for row in matrix)
    return [functools.reduce(operator.add, each) for each in terms]


def _written(x: Array) -> Array:
    """The next step reads each element several times, and would compute it for each."""
    return fence([x])[0]
