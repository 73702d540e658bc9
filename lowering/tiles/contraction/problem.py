"""A contraction to be planned, and the plan that comes back."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ipusim.lowering.tiles.absent_types import multiplies_as_half
from ipusim.lowering.tiles.mapping import Shape, stored_itemsize
from ipusim.lowering.tiles.op_plan import Choices
from ipusim.lowering.tiles.targets import Target

# How many times larger than the rest an operand has to be, and one whose copy would crowd a tile.
_DWARFS, _DWARFS_IF_LARGE, _LARGE_ELEMENTS = 100, 8, 2**24


@dataclass(frozen=True)
class Window:
    """One spatial axis of a convolution."""

    inputs: int
    taps: int
    outputs: int
    stride: int = 1
    input_dilation: int = 1
    kernel_dilation: int = 1

    @property
    def is_dilated(self) -> bool:
        return self.input_dilation > 1 or self.kernel_dilation > 1

    @property
    def products(self) -> float:
        """Pairs of a tap and an output, less those that meet only dilation's zeros or padding."""
        most = min(self.outputs / self.input_dilation, self.inputs) * self.taps
        return most if self.is_dilated else min(most, self.inputs * self.outputs)


@dataclass(frozen=True)
class Precision:
    """Bytes of an operand, a partial sum and a result, and whether they are floating point."""

    operand: int
    partial: int
    result: int
    floating: bool = True
    of_integers: bool = False  # which are cast to floats, to be multiplied

    @classmethod
    def of(cls, dtype: np.dtype, output: np.dtype, target: Target, choices: Choices) -> "Precision":
        operand, result = stored_itemsize(dtype), stored_itemsize(output)
        if multiplies_as_half(dtype):
            return cls(2, 4, result, of_integers=True)
        if dtype.kind in "iuc":
            return cls(operand, max(4, operand), result, floating=False)
        if operand == 1 and target.fp8:
            return cls(1, 2, result)
        # Partials narrower than the operands or the result are ignored.
        half = choices.partials == "float16" and max(operand, result) <= 2
        return cls(max(2, operand), 2 if half else 4, result)


@dataclass(frozen=True)
class Contraction:
    """`groups` products of (rows x windows x depth) with (depth x taps x columns)."""

    groups: int
    rows: int
    depth: int
    columns: int
    precision: Precision
    windows: tuple[Window, ...] = ()

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def positions(self) -> int:
        return self.rows * math.prod(window.outputs for window in self.windows)

    @property
    def lhs_size(self) -> int:
        field = math.prod(window.inputs for window in self.windows)
        return self.groups * self.rows * field * self.depth

    @property
    def rhs_size(self) -> int:
        return self.groups * self.depth * self.taps * self.columns

    @property
    def flops(self) -> int:
        products = math.prod(window.products for window in self.windows)
        return int(2 * self.groups * self.rows * self.depth * self.columns * products)

    @property
    def is_dwarfed_by(self) -> Literal["lhs", "rhs"] | None:
        """The operand of a matmul, if any, that is far larger than the other and the result."""
        result = self.groups * self.rows * self.columns
        if self.windows:
            return None
        smaller, larger = sorted((self.lhs_size, self.rhs_size))
        times = _DWARFS_IF_LARGE if larger >= _LARGE_ELEMENTS else _DWARFS
        if larger <= times * (smaller + result):
            return None
        return "lhs" if larger == self.lhs_size else "rhs"

    def swapped(self) -> "Contraction":
        return dataclasses.replace(self, rows=self.columns, columns=self.rows)

    def expanded(self, axes: Shape) -> "Contraction":
        """The same product, with the taps of these windows unrolled into the depth."""
        rows, depth = self.rows, self.depth
        for window in (self.windows[axis] for axis in axes):
            rows *= min(window.outputs, window.inputs) if window.taps == 1 else window.outputs
            depth *= window.taps
        kept = tuple(window for axis, window in enumerate(self.windows) if axis not in axes)
        return dataclasses.replace(self, rows=rows, depth=depth, windows=kept)


@dataclass(frozen=True, kw_only=True)
class ContractionPlan:
    """How a matmul or convolution is cut over tiles and over time.

    Rows always belong to the left operand and columns to the right, also when `swapped` has the
    matrix unit hold the left operand. The windows in `expanded` are first unrolled into rows and
    depth; `field_splits` and `kernel_splits` have an entry for each of the other windows.
    """

    problem: Contraction
    expanded: Shape
    method: str  # "amp", "dot" along the depth, or "groupwise" across groups
    swapped: bool

    group_split: int
    row_split: int
    field_splits: Shape
    depth_split: int
    kernel_splits: Shape
    column_split: int
    serial_rows: int
    serial_depth: int
    serial_columns: int

    # One tile's padded share of one serial step, as (groups, positions, depth, columns).
    block: Shape
    # Products are summed in float within a grain of depth, and in the partial type between grains.
    depth_grain: int
    column_grain: int
    # Partials of one output that each stage of the reduction between tiles adds up.
    reduction_fan_ins: Shape

    # What the busiest tile holds and does in one serial step.
    lhs_block_bytes: int
    rhs_block_bytes: int
    partial_block_bytes: int
    kernel_cycles: int

    @property
    def partial_dtype(self) -> np.dtype:
        precision = self.problem.precision
        is_exact = precision.of_integers or not precision.floating
        return np.dtype(f"{'int' if is_exact else 'float'}{8 * precision.partial}")

    @property
    def position_split(self) -> int:
        return self.row_split * math.prod(self.field_splits)

    @property
    def partials_per_output(self) -> int:
        return self.depth_split * math.prod(self.kernel_splits)

    @property
    def tiles_used(self) -> int:
        return self.group_split * self.position_split * self.partials_per_output * self.column_split

    @property
    def serial_steps(self) -> int:
        return self.serial_rows * self.serial_depth * self.serial_columns
