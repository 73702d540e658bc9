"""Which inputs of a function hold its samples, by following each one's axis through the graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ipusim.ir.axes import Reduce
from ipusim.ir.editing import clone, rewrite
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.control import Loop
from ipusim.ir.transforms.memory.sharding.following import Follower
from ipusim.ir.transforms.memory.sharding.forms import Split
from ipusim.ir.transforms.simplify.prune import prune

BatchAxes = dict[str, int | None]  # the batch's inputs with their axes; a scalar has none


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
    trail = Follower(x.shape[axis], lambda follower, call, cut: call.derivative).follow(
        graph, {x: Split(axis)}
    )
    stuck = set(trail.stuck)
    summed = {y for y, form in trail.forms.items() if isinstance(form, Reduce)}
    obstacles = [op for op in graph.ops if op in stuck or not summed.isdisjoint(op.outputs)]
    obstacle = min(obstacles, key=lambda op: not isinstance(op, Loop), default=None)
    forms = [form for y in graph.outputs if isinstance(form := trail.forms.get(y), Split)]
    reaches = any(form.groups == 1 and rows in (None, form.axis) for form in forms)
    return Verdict(graph.reads()[x] > 0, reaches, obstacle)


def choices(
    whole: Graph, guess: BatchAxes, others: BatchAxes
) -> Iterator[tuple[BatchAxes, Op | str | None]]:
    """Ways to split the batch, the likeliest first, each with what speaks against it.

    `others` are further inputs that may hold samples.
    """
    graph = clone(whole)
    for each in graph.graphs():  # an effect, such as a print, moves no data between samples
        rewrite(each, lambda _, op: None if op.outputs else [])
    prune(graph)
    inputs = {x.name: x for x in graph.inputs}
    scalars = {name: None for name, axis in guess.items() if axis is None}
    axes = {name: axis for name, axis in (others | guess).items() if axis is not None}
    axes = {name: axis for name, axis in axes.items() if inputs[name].shape[axis] > 1}
    rows = None if any(axes.values()) else 0
    verdicts = {name: follow(graph, inputs[name], axis, rows) for name, axis in axes.items()}
    if not any(verdict.is_by_rows for verdict in verdicts.values()):
        # What a loop steps along is time, and the samples then lie along the next axis.
        timed = [
            name
            for name, v in verdicts.items()
            if isinstance(v.obstacle, Loop) and inputs[name].rank > 1
        ]
        later = {
            name: follow(graph, inputs[name], 1, None)
            for name in timed
            if inputs[name].shape[1] > 1
        }
        for name in (name for name, verdict in later.items() if verdict.is_by_rows):
            axes[name], verdicts[name] = 1, later[name]
            states = (
                x for x in axes if x not in timed and inputs[x].shape[0] == inputs[name].shape[1]
            )
            verdicts.update((x, follow(graph, inputs[x], 0, None)) for x in states)

    def chosen(is_wanted: Callable[[Verdict], bool]) -> BatchAxes:
        wanted = {name: axes[name] for name, verdict in verdicts.items() if is_wanted(verdict)}
        lengths = {inputs[name].shape[axis] for name, axis in wanted.items()}
        # An input that is not read may still give the function a shape.
        unread = (name for name, v in verdicts.items() if not v.is_read and name in guess)
        fitting = (
            name for name in unread if not lengths or inputs[name].shape[axes[name]] in lengths
        )
        return {**wanted, **{name: axes[name] for name in fitting}, **scalars}

    def doubt(names: Iterable[str]) -> Op | str | None:
        doubted = [name for name in names if name in verdicts and verdicts[name].is_read]
        doubted = [name for name in doubted if not verdicts[name].is_by_rows]
        return (verdicts[doubted[0]].obstacle or doubted[0]) if doubted else None

    plain, likely = chosen(lambda v: v.is_by_rows), chosen(lambda v: v.reaches_rows)
    for batch in (plain, likely):
        if batch.keys() - scalars.keys():
            yield batch, doubt(batch)
    yield guess, doubt(guess)
