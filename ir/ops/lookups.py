"""Gather and scatter ops, and the matrix form in which a scatter-reduce is planned and run."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ipusim.ir.axes import SUM, Axis, other_axes
from ipusim.ir.graph import Op, Shape, Spec, Trait
from ipusim.ir.ops.registry import Combining, define, require, require_axes, without

SCATTER_REDUCTIONS = ("sum", "max", "min", "mul", "none", "mean")


@define("gather", Trait.COMPUTE, Trait.LOOKUP)
class Gather(Op):
    """`lax.gather`."""

    offset_dims: Shape
    collapsed_slice_dims: Shape
    start_index_map: Shape
    slice_sizes: Shape
    operand_batching_dims: Shape = ()
    start_indices_batching_dims: Shape = ()
    mode: str = "clip"  # or "fill", or "promise_in_bounds"
    fill_value: Any = None
    unique_indices: bool = False
    indices_are_sorted: bool = False

    def infer(self, table: Spec, indices: Spec) -> Spec:
        require(indices.dtype.kind in "iu", "indices must be integers")
        is_one_index = indices.shape[-1] == len(self.start_index_map)
        require(is_one_index, "the last axis of indices is one index")
        require(len(self.slice_sizes) == len(table.shape), "needs one slice size an axis")
        shape = list(indices.shape[:-1])
        window = without(self.slice_sizes, self.collapsed_slice_dims + self.operand_batching_dims)
        for axis, size in zip(self.offset_dims, window, strict=True):
            shape.insert(axis, size)
        return Spec(tuple(shape), table.dtype)

    def split_axes(self) -> Iterable[Axis]:
        table, batching = self.inputs[0], self.operand_batching_dims
        paired = dict(zip(self.start_indices_batching_dims, batching, strict=True))
        for lookup, axis in enumerate(other_axes(self.output.rank, self.offset_dims)):
            yield Axis((paired.get(lookup), lookup), axis)
        window = other_axes(table.rank, self.collapsed_slice_dims, batching)
        for old, new in zip(window, self.offset_dims, strict=True):
            if self.slice_sizes[old] == table.shape[old] and old not in self.start_index_map:
                yield Axis((old, None), new)

    def resized(self, operands: Sequence[Spec], results: Sequence[Spec]) -> dict[str, Any]:
        return {"slice_sizes": tuple(map(min, self.slice_sizes, operands[0].shape))}


@define("scatter", Trait.COMPUTE, Trait.LOOKUP)
class Scatter(Combining):
    """`lax.scatter` and its reducing forms."""

    op: str
    update_window_dims: Shape
    inserted_window_dims: Shape
    scatter_dims_to_operand_dims: Shape
    operand_batching_dims: Shape = ()
    scatter_indices_batching_dims: Shape = ()
    mode: str = "fill"
    unique_indices: bool = False
    indices_are_sorted: bool = False

    @property
    def slice_sizes(self) -> Shape:
        """Of the window that one index updates, as a gather would give them."""
        table, _, updates = self.inputs
        single = (*self.inserted_window_dims, *self.operand_batching_dims)
        sizes = (updates.shape[axis] for axis in self.update_window_dims)
        return tuple(1 if axis in single else next(sizes) for axis in range(table.rank))

    def infer(self, table: Spec, indices: Spec, updates: Spec) -> Spec:
        require(self.op in ("set", "add", "sub", "mul", "max", "min"), f"unknown op {self.op!r}")
        require(indices.dtype.kind in "iu", "indices must be integers")
        require(updates.dtype == table.dtype, "updates must have the table's type")
        lookups = without(updates.shape, self.update_window_dims)
        require(lookups == indices.shape[:-1], "needs one update an index")
        return table

    def split_axes(self) -> Iterable[Axis]:
        (table, _, updates), batching = self.inputs, self.operand_batching_dims
        paired = dict(zip(self.scatter_indices_batching_dims, batching, strict=True))
        for lookup, axis in enumerate(other_axes(updates.rank, self.update_window_dims)):
            if lookup in paired:
                yield Axis((paired[lookup], lookup, axis), paired[lookup])
            elif self.op in ("add", "sub"):
                yield Axis((SUM, lookup, axis), SUM)
        window = other_axes(table.rank, self.inserted_window_dims, batching)
        for old, axis in zip(window, self.update_window_dims, strict=True):
            indexed = old in self.scatter_dims_to_operand_dims
            if updates.shape[axis] == table.shape[old] and not indexed:
                yield Axis((old, None, axis), old)

    def overwritable(self) -> list[tuple[int, int]]:
        return [(0, 0)]


@define("scatter_reduce", Trait.COMPUTE, Trait.LOOKUP)
class ScatterReduce(Combining):
    """Folds each element of `src` into the slot along `axis` that its index names.

    `index` has the rank of `src`, and stretches over any other axis on which it has length 1.
    """

    axis: int
    size: int
    reduction: str

    @property
    def combination(self) -> str:
        return {"sum": "add", "mean": "add", "none": "set"}.get(self.reduction, self.reduction)

    def infer(self, src: Spec, index: Spec, *initial: Spec) -> Spec:
        axis, known = self.axis, SCATTER_REDUCTIONS
        require(self.reduction in known, f"reduction must be one of {known}")
        require_axes((axis,), len(src.shape))
        require(index.dtype.kind in "iu", "indices must be integers")
        stretches = all(n in (1, whole) for n, whole in zip(index.shape, src.shape, strict=True))
        require(stretches and index.shape[axis] == src.shape[axis], "needs one index an element")
        result = Spec((*src.shape[:axis], self.size, *src.shape[axis + 1 :]), src.dtype)
        require(initial in ((), (result,)), f"initial values must be {result}")
        return result

    def split_axes(self) -> Iterable[Axis]:
        src, index, *initial = self.inputs
        for axis in other_axes(src.rank, (self.axis,)):
            indexed = axis if index.shape[axis] == src.shape[axis] else None
            yield Axis((axis, indexed, *[axis] * len(initial)), axis)
        if self.reduction == "sum":
            yield Axis((self.axis, self.axis, *[SUM] * len(initial)), SUM)

    def overwritable(self) -> list[tuple[int, int]]:
        return [(0, 2)] if len(self.inputs) == 3 else []


class ScatterForm(NamedTuple):
    """A scatter-reduce as independent scatters of `lookups` rows of `features` elements.

    Transposed by `order`, `src` reshapes to (groups, lookups, features), `index` to
    (groups, lookups), and the result to (groups, size, features).
    """

    order: Shape
    groups: int
    lookups: int
    features: int


def scatter_form(src_shape: Shape, index_shape: Shape, axis: int) -> ScatterForm:
    others = [other for other in range(len(src_shape)) if other != axis]
    own_index = [other for other in others if index_shape[other] != 1]
    shared_index = [other for other in others if index_shape[other] == 1]
    return ScatterForm(
        order=(*own_index, axis, *shared_index),
        groups=math.prod(src_shape[other] for other in own_index),
        lookups=src_shape[axis],
        features=math.prod(src_shape[other] for other in shared_index),
    )
