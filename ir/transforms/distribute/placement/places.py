"""Where an op runs."""

import functools
from typing import NamedTuple

from ipusim.ir.graph import Graph, Op, Section, Tensor, changed
from ipusim.ir.ops.control import Branch
from ipusim.ir.ops.markers import Gradient


class Place(NamedTuple):
    stage: int | None
    ipu: int


@functools.cache
def depth(place: Place) -> tuple[int, int]:
    """Sorts places in the order in which the forward pass reaches them."""
    return place.ipu if place.stage is None else place.stage, place.ipu


def place_of(op: Op) -> Place | None:
    settings = op.settings
    return None if settings.ipu is None else _place(settings.stage, settings.ipu)


_place = functools.cache(Place)


def move(op: Op, place: Place | None) -> None:
    stage, ipu = place or (None, None)
    if (stage, ipu) != (op.settings.stage, op.settings.ipu):
        op.settings = changed(op.settings, stage=stage, ipu=ipu)


def ops_inside(op: Op) -> list[Op]:
    return [inner for below in op.subgraphs for graph in below.graphs() for inner in graph.ops]


def busiest_first(op: Op) -> list[Graph]:
    """An op's subgraphs share one signature. The one that does most says where its tensors lie."""
    graphs = list(dict.fromkeys(op.subgraphs))
    return sorted(graphs, key=lambda graph: -len(graph.ops)) if isinstance(op, Branch) else graphs


def after_the_loss(graph: Graph) -> set[Op]:
    """The backward and update ops, and whatever reads their results.

    An optimizer that follows `jax.grad` is known only in this way.
    """
    found: set[Op] = set()
    results: set[Tensor] = set()
    for op in graph.ops:
        is_marked = op.settings.section is not Section.FORWARD or isinstance(op, Gradient)
        if is_marked or not results.isdisjoint(op.inputs):
            found.add(op)
            results.update(op.outputs)
    return found
