"""Plans the reduction of a whole tensor, stage by stage."""

import dataclasses
import functools
import math
import operator
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float
from ipusim.lowering.tiles import targets
from ipusim.lowering.tiles.mapping import Layout, Shape, linear_layout, stored_itemsize
from ipusim.lowering.tiles.op_plan import OpPlan
from ipusim.lowering.tiles.reduction import operations, routing
from ipusim.lowering.tiles.reduction.cost import cost_of
from ipusim.lowering.tiles.reduction.holdings import Holdings, find_holdings
from ipusim.lowering.tiles.reduction.operations import Element, Kernel
from ipusim.lowering.tiles.reduction.patterns import Axes, Axis, merge_axes
from ipusim.lowering.tiles.reduction.specialisations import Specialisation
from ipusim.lowering.tiles.reduction.stages import (
    InputStage,
    Segments,
    Stage,
    intermediate_stage,
    needs_intermediate_stage,
    output_stage,
)
from ipusim.lowering.tiles.targets import Target

_MIN_OUTPUT_VECTORS_PER_TILE = 4
_MAX_ELEMENTS = 1 << 44


@dataclass(frozen=True, slots=True)
class Vertex:
    """One task for one worker."""

    tile: int
    worker: int
    # The compute set, counted from 0. Each starts when the one before has finished.
    stage: int
    specialisation: Specialisation
    # "input", "intermediate" or "output": the stage across tiles that the compute set is part of.
    phase: str
    # Why the tile's work was cut like this: "single_stage", "large_inner_factor", or one of the
    # two-stage paths "small_inner_factor", "awkward_columns" and "split_rows".
    path: str
    op: str
    outputs: int
    partials: int
    # Tile cycles from the start of this vertex to its end.
    cycles: int


@dataclass(frozen=True, eq=False)
class ReductionPlan:
    """How an IPU would reduce a tensor. Plans are cached and shared."""

    shape: Shape
    dtype: np.dtype[Any]
    axes: Shape
    op: str
    scale: float | None
    update: bool
    target: Target = dataclasses.field(repr=False)
    holdings: Holdings = dataclasses.field(repr=False)
    stages: tuple[Stage, ...] = dataclasses.field(repr=False)
    output_layout: Layout = dataclasses.field(repr=False)

    @property
    def output_shape(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    @property
    def partial_dtype(self) -> np.dtype[Any]:
        return operations.partial_type(self.op, self.dtype)

    @property
    def cycles(self) -> int:
        """Modelled tile cycles: compute, exchange and sync."""
        return self.cost.cycles

    @functools.cached_property
    def cost(self) -> OpPlan:
        source = self.holdings.layout
        return cost_of(self.stages, source, self.output_layout, self.target).replace(
            flops=source.size * (2 if self.op == "square_add" else 1),
            input_layouts=(source,),
            output_layouts=(self.output_layout,),
            detail=self,
        )

    @functools.cached_property
    def vertices(self) -> tuple[Vertex, ...]:
        """Every vertex on every tile, in the order of their compute sets."""
        vertices: list[Vertex] = []
        for stage in self.stages:
            first = vertices[-1].stage + 1 if vertices else 0
            vertices += sorted(_vertices_of(stage, first), key=lambda v: (v.stage, v.tile))
        return tuple(vertices)

    def route(self) -> routing.Routing:
        """Tables as large as the input, so they are made on demand and not kept."""
        return routing.route(_axes_of(self.shape, self.axes), self.holdings, self.stages)

    def run(self, x: ArrayLike, out: ArrayLike | None = None) -> NDArray[Any]:
        """Reduce `x` vertex by vertex, in the plan's types and order.

        A plan made with `update=True` combines the result with `out`, which it leaves unchanged.
        """
        if self.update != (out is not None):
            raise Error(
                "This plan updates an existing output: pass it as run(x, out)."
                if self.update
                else "Only a plan made with update=True takes `out`."
            )
        x = _checked_array("input", x, self.shape, self.dtype)
        with np.errstate(all="ignore"):
            result = routing.run(self.route(), x, self.partial_dtype).reshape(self.output_shape)
            if self.scale is not None:
                # log_add works on logarithms, where scaling is adding.
                scaled = np.add if self.op == "log_add" else np.multiply
                result = scaled(result, np.asarray(self.scale, self.partial_dtype))
            if out is not None:
                previous = _checked_array("output", out, self.output_shape, self.dtype)
                result = operations.COMBINERS[self.op](previous.astype(result.dtype), result)
            return np.asarray(result).astype(self.dtype)


def plan_reduction(
    shape: Sequence[int],
    dtype: DTypeLike,
    axes: int | Iterable[int] | None,
    *,
    op: str = "add",
    target: str | Target = "gc200",
    scale: float | None = None,
    update: bool = False,
    layout: Layout | None = None,
) -> ReductionPlan:
    """Plan the reduction of a tensor over `axes` (None for all), as PopLibs would.

    `op` is "add", "square_add", "mul", "max", "min", "log_add", "and" or "or". The result is
    multiplied by `scale`, and with `update` is combined by `op` with an existing output. The input
    is mapped linearly over the tiles unless a `layout` is given.
    """
    shape = _checked_shape(shape)
    reduced = _checked_axes(axes, shape)
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        raise Error(f"{dtype!r} is not a data type. Try 'float32' or 'float16'.") from None
    operations.check_operation(op, dtype)
    _check_scale(scale, op, dtype)
    target = targets.target(target)
    if layout is not None and (layout.size, layout.tiles) != (math.prod(shape), target.tiles):
        raise Error(f"This layout is not that of a {shape} tensor on {target.tiles} tiles.")
    return _plan(shape, dtype, reduced, op, scale, bool(update), target, layout)


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: Shape,
    dtype: np.dtype[Any],
    reduced: Shape,
    op: str,
    scale: float | None,
    update: bool,
    target: Target,
    layout: Layout | None,
) -> ReductionPlan:
    axes = _axes_of(shape, reduced)
    holdings = find_holdings(axes, layout) if layout else None
    holdings = holdings or find_holdings(axes, linear_layout(shape, dtype, target))
    assert holdings is not None
    element, partial = Element.of(dtype), Element.of(operations.partial_type(op, dtype))
    whole = Kernel(op, element, partial, element, True, adjusts=update or scale is not None)
    # A hash of the problem spreads different reductions' intermediate stages over the tiles.
    first_tile = zlib.crc32(repr((axes, op)).encode()) % target.tiles
    stages, output = _stages(holdings, whole, dtype, target, first_tile)
    return ReductionPlan(
        shape, dtype, reduced, op, scale, update, target, holdings, tuple(stages), output
    )


def _stages(
    holdings: Holdings, kernel: Kernel, dtype: np.dtype[Any], target: Target, first_tile: int
) -> tuple[list[Stage], Layout]:
    """`kernel` is always the job that is left: each stage but the last does its first half."""
    spans, segments = holdings.spans, Segments.of(holdings.spans)
    if segments.rows.max() == 1:
        stage = InputStage(holdings, kernel, target.workers)
        return [stage], _beside_the_input(holdings.layout, segments.columns, dtype)

    stages: list[Stage] = []
    if segments.partials < holdings.layout.size:
        stages.append(InputStage(holdings, kernel.first_half(), target.workers))
        kernel = kernel.second_half()
    kernel = kernel._replace(reads_input=False)
    while needs_intermediate_stage(spans, segments, target):
        stages.append(intermediate_stage(segments, kernel.first_half(), target, first_tile))
        kernel, spans = kernel.second_half(), stages[-1].results
        segments = Segments.of(spans)
    # The last vertices write the type that they accumulate in, and a cast follows if need be.
    kernel = kernel._replace(result=kernel.partial)
    grain = kernel.partial.vector
    minimum = _MIN_OUTPUT_VECTORS_PER_TILE * grain
    output = linear_layout((segments.columns,), dtype, target, grain=grain, min_elements=minimum)
    return [*stages, output_stage(segments, kernel, target.workers, output)], output


def _beside_the_input(source: Layout, columns: int, dtype: np.dtype[Any]) -> Layout:
    """Outputs that stay on their input's tiles, taken to be spread evenly over them."""
    spread = Layout((columns,), (source.blocks,), (1,), stored_itemsize(dtype), source.tiles)
    return dataclasses.replace(spread, offset=source.offset, placement=source.placement)


def _axes_of(shape: Shape, reduced: Shape) -> Axes:
    return merge_axes(Axis(size, axis in reduced) for axis, size in enumerate(shape))


def _vertices_of(stage: Stage, first_compute_set: int) -> Iterable[Vertex]:
    for kind in range(stage.kinds.max() + 1):
        tiles = stage.tiles[stage.kinds == kind].tolist()
        for vertex in stage.plan(kind).vertices:
            details = (
                vertex.worker,
                first_compute_set + vertex.step,
                vertex.specialisation,
                stage.phase,
                vertex.path,
                vertex.kernel.op,
                sum(region.width for region in vertex.regions),
                sum(region.elements for region in vertex.regions),
                vertex.cycles * stage.workers,
            )
            yield from (Vertex(tile, *details) for tile in tiles)


def _whole_numbers(what: str, values: Any) -> Shape:
    try:
        return tuple(map(operator.index, values if np.iterable(values) else [values]))
    except TypeError:
        raise Error(f"The {what} of a reduction must be whole numbers, not {values!r}.") from None


def _checked_shape(shape: Sequence[int]) -> Shape:
    shape = _whole_numbers("sizes", shape)
    if min(shape, default=1) < 0:
        raise Error(f"The shape {shape} has a negative size.")
    if 0 in shape:
        raise Error(
            f"A tensor of shape {shape} gives an empty set of partials, so there is nothing to "
            "plan. Every axis needs at least one element."
        )
    if math.prod(shape) > _MAX_ELEMENTS:
        raise Error(f"A tensor of shape {shape} is far too large to lie on the tiles of an IPU.")
    return shape


def _checked_axes(axes: int | Iterable[int] | None, shape: Shape) -> Shape:
    given = tuple(range(len(shape))) if axes is None else _whole_numbers("axes", axes)
    for axis in given:
        if not -len(shape) <= axis < len(shape):
            raise Error(f"Cannot reduce axis {axis}: the shape {shape} has {len(shape)} axes.")
    reduced = tuple(sorted({axis % len(shape) for axis in given}))
    if len(reduced) < len(given):
        raise Error(f"The axes {given} name an axis twice. Give each once.")
    return reduced


def _check_scale(scale: Any, op: str, dtype: np.dtype[Any]) -> None:
    if scale is None:
        return
    if op in operations.LOGICAL or dtype.kind == "b":
        raise Error(f"A reduction of {dtype} by {op!r} cannot be scaled. Leave `scale` out.")
    if not isinstance(scale, int | float | np.integer | np.floating):
        raise Error(f"A reduction's scale must be a number, not {scale!r}.")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= scale <= limits.max or scale != int(scale):
            raise Error(f"The scale {scale!r} is out of range: it must be a value of {dtype}.")
    elif not abs(float(scale)) <= float(np.finfo(np.float32).max):
        raise Error(f"The scale {scale!r} is out of range: it must be a finite float32.")


def _checked_array(what: str, value: ArrayLike, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.empty(0, dtype=object)
    if array.dtype == object:
        raise Error(f"The {what} is ragged or not numeric. Pass an array of shape {shape}.")
    if array.shape != shape:
        raise Error(f"The {what} has shape {array.shape}, but the plan is for {shape}.")
    fractions = is_float(array.dtype) and dtype.kind in "biu"
    if fractions or array.dtype.kind in "SUMm" or (array.dtype.kind == "c" != dtype.kind):
        raise Error(f"The {what} is {array.dtype}, but the plan is for {dtype}. Cast it first.")
    return array.astype(dtype, copy=False)
