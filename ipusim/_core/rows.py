"""Which inputs of a function hold its samples, by following each one's axis through the graph."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ipusim.ir.axes import Reduce
from ipusim.ir.editing import clone, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.lookups import Gather, Scatter
from ipusim.ir.ops.movement import Broadcast, Concat, Iota, Reshape
from ipusim.ir.transforms.memory.sharding.following import Follower
from ipusim.ir.transforms.memory.sharding.forms import Split
from ipusim.ir.transforms.simplify.prune import prune

BatchAxes = dict[str, int | None]  # the batch's inputs with their axes; a scalar has none
Doubt = Op | str | None  # an obstacle, or an input that reaches no result's rows


class Verdict(NamedTuple):
    """What a graph does with one axis of an input."""

    is_read: bool
    reaches_rows: bool  # a result has the axis, where its rows are
    # An op that mixes its entries, or is not known to keep them apart. A loop tells the most.
    obstacle: Op | None

    @property
    def is_by_rows(self) -> bool:
        return self.reaches_rows and self.obstacle is None


def follow(graph: Graph, x: Tensor, axis: int, rows: int | None) -> Verdict:
    """`rows` is the axis of the results that has to continue it, or None for any."""
    length = x.shape[axis]
    follower = Follower(length, lambda follower, call, cut: call.derivative)
    trail = follower.follow(graph, {x: Split(axis)})
    stuck = set(trail.stuck)
    picks = {op for op in stuck if _picks_from_each_row(graph, op, length)}
    if picks:
        own_rows = {op.output: Split(0) for op in picks}
        trail = follower.follow(graph, {x: Split(axis), **own_rows}, whole=picks)
        stuck = set(trail.stuck) - picks
    summed = {y for y, form in trail.forms.items() if isinstance(form, Reduce)}
    obstacles = [op for op in graph.ops if op in stuck or not summed.isdisjoint(op.outputs)]
    obstacle = min(obstacles, key=lambda op: not isinstance(op, Loop), default=None)
    forms = [form for y in graph.outputs if isinstance(form := trail.forms.get(y), Split)]
    reaches = any(form.groups == 1 and rows in (None, form.axis) for form in forms)
    return Verdict(graph.reads()[x] > 0, reaches, obstacle)


def integer_sources(graph: Graph, tensors: Iterable[Tensor]) -> set[Tensor]:
    """`tensors`, and the integers from which they are computed."""
    found = set(tensors)
    for op in reversed(graph.ops):
        if not found.isdisjoint(op.outputs):
            found.update(x for x in op.inputs if x.dtype.kind in "iu")
    return found


def looks_up_rows(op: Op) -> bool:
    """Whether the first entry of each index is a place along the table's leading axis."""
    if isinstance(op, Gather):
        return op.start_index_map[:1] == (0,)
    return isinstance(op, Scatter) and op.scatter_dims_to_operand_dims[:1] == (0,)


def _picks_from_each_row(graph: Graph, op: Op, length: int) -> bool:
    """As `x[arange(len(x)), labels]` does."""
    if not looks_up_rows(op) or any(x.shape[:1] != (length,) for x in (*op.inputs[:2], op.output)):
        return False
    makers, x = graph.producers(), op.inputs[1]
    while maker := makers.get(x):
        if isinstance(maker, Iota):
            return x.size == length
        if isinstance(maker, Broadcast | Cast | Concat | Reshape):
            x = maker.inputs[0]
        elif maker.kind == "select":  # JAX wraps negative indices
            x = maker.inputs[1]
        else:
            return False
    if x.data is None or x.shape[:1] != (length,):
        return False
    return np.array_equal(x.data.reshape(length, -1)[:, 0], np.arange(length))


def choices(whole: Graph, guess: BatchAxes, others: BatchAxes) -> Iterator[tuple[BatchAxes, Doubt]]:
    """Ways to split the batch, the likeliest first, each with what speaks against it.

    `guess` is among them. `others` are further inputs that may hold samples.
    """
    graph = clone(whole)
    for each in graph.graphs():  # an effect, such as a print, moves no data between samples
        rewrite(each, lambda _, op: None if op.outputs else [])
    prune(graph)
    inputs = {x.name: x for x in graph.inputs}
    scalars = {name: None for name, axis in guess.items() if axis is None}
    axes = {name: axis for name, axis in (others | guess).items() if axis is not None}
    candidates = {name: inputs[name] for name in axes}
    axes = {name: axis for name, axis in axes.items() if inputs[name].shape[axis] > 1}
    rows = None if any(axes.values()) else 0
    verdicts = {name: follow(graph, inputs[name], axis, rows) for name, axis in axes.items()}

    def chosen(is_wanted: Callable[[Verdict], bool]) -> BatchAxes:
        wanted = {name: axes[name] for name, verdict in verdicts.items() if is_wanted(verdict)}
        lengths = {inputs[name].shape[axis] for name, axis in wanted.items()}
        # An input that is not read may still give the function a shape.
        unread = (name for name, v in verdicts.items() if not v.is_read and name in guess)
        fitting = (
            name for name in unread if not lengths or inputs[name].shape[axes[name]] in lengths
        )
        return {**wanted, **{name: axes[name] for name in fitting}}

    def doubt(names: Collection[str]) -> Doubt:
        doubted = [name for name in names if name in verdicts and verdicts[name].is_read]
        doubted = [name for name in doubted if not verdicts[name].is_by_rows]
        return (verdicts[doubted[0]].obstacle or doubted[0]) if doubted else None

    if plain := chosen(lambda v: v.is_by_rows):
        yield plain | scalars, None
    # What a loop steps along is time, and the samples then lie along the next axis.
    for name, verdict in verdicts.items():
        x = inputs[name]
        is_timed = isinstance(verdict.obstacle, Loop) and x.rank > 1 and x.shape[1] > 1
        if is_timed and follow(graph, x, 1, None).is_by_rows:
            yield _along(graph, candidates, x.shape[1]) | {name: 1} | scalars, None
    # The guess goes before a doubtful choice, unless that only leaves out weights.
    likely = chosen(lambda v: v.reaches_rows)
    left_out = [verdicts[name].obstacle for name in verdicts if name in guess.keys() - likely]
    is_first = all(op and op.has(Trait.PRODUCT) for op in left_out)
    singles: list[BatchAxes] = [{name: axes[name]} for name in reversed(verdicts) if name in guess]
    batches: list[BatchAxes] = [likely, guess] if is_first else [guess, likely]
    for batch in batches + singles:
        if batch or batch is guess:
            yield batch | scalars, doubt(batch)


def _along(graph: Graph, inputs: dict[str, Tensor], length: int) -> BatchAxes:
    """Each input's first axis of that length which is treated row by row."""
    return {
        name: axis
        for name, x in inputs.items()
        for axis in reversed(range(x.rank))
        if x.shape[axis] == length and follow(graph, x, axis, None).is_by_rows
    }
