"""Cuts a forward pass into stages that are alike in cycles and in memory."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.lookups import Gather, ScatterReduce
from ipusim.ir.transforms.distribute.placement.places import after_the_loss
from ipusim.ir.transforms.memory.layers import layer_scans
from ipusim.ir.views import is_view, view_bases

_MOST_CANDIDATES = 512
# A weight brings a gradient and optimizer state. Inference counts them too, so that it is cut
# where training is and finds each weight on the same IPU.
_COPIES_OF_A_WEIGHT = 4


@dataclass(frozen=True)
class Costs:
    """What balancing needs to know of the machine."""

    cycles: Callable[[Op], int]  # of an op that is planned whole
    link_bytes_per_cycle: float
    ring_bytes_per_cycle: float  # what each IPU sends in a collective

    def of(self, op: Op) -> int:
        if not op.subgraphs or op.has(Trait.COMPUTE):
            return 0 if is_view(op) else self.cycles(op)
        once = max(sum(map(self.of, graph.ops)) for graph in op.subgraphs)
        return once * op.expected_trips if isinstance(op, Loop) else once


def divide(graph: Graph, parts: int, costs: Costs, fractions: Sequence[float]) -> list[list[Op]]:
    """The layers of each stage, of which there are `parts` unless the graph is too small.

    A scan over layers stands in a stage once for each of its trips there. `fractions`, if there
    are any, say how much of the cycles comes before each cut.
    """
    spine = _spine(graph)
    if not spine:
        return []
    scans = layer_scans(graph)
    trips = np.array([op.trips if op in scans else 1 for op in spine])  # type: ignore[attr-defined]
    amounts = list(map(costs.of, spine)), _held_bytes(graph, spine)
    # Entry p of each array describes a cut just before op p.
    cycles, held = (np.cumsum([0, *np.repeat(each / trips, trips)]) for each in amounts)
    link = np.repeat(_crossing_bytes(graph, spine), [*trips, 1]) / costs.link_bytes_per_cycle
    spine = [op for op, count in zip(spine, trips, strict=True) for _ in range(count)]
    candidates = _candidates(spine, link, parts)
    parts = min(parts, len(candidates) - 1)
    total = max(cycles[-1], 1)
    time, link = cycles[candidates] / total, link[candidates] / total
    if fractions:
        distances = [np.abs(time - fraction) + link for fraction in (*fractions[: parts - 1], 1)]
        chosen = _cheapest_cuts([distance[None, :] for distance in distances])
    else:
        memory = held[candidates] / max(held[-1], 1)
        # Cubes make the largest shares count most, and still even out the rest.
        load = np.abs(_between(time) + link) ** 3 + np.abs(_between(memory)) ** 3
        chosen = _cheapest_cuts([load] * parts)
    cuts = candidates[chosen]
    return [spine[start:stop] for start, stop in itertools.pairwise(cuts)]


def _is_layer(op: Op) -> bool:
    return op.has(Trait.PRODUCT) or isinstance(op, Gather | ScatterReduce | Loop)


def _spine(graph: Graph) -> list[Op]:
    """The forward ops from the first layers on. What only prepares their operands will follow."""
    late = after_the_loss(graph)
    work = [op for op in graph.ops if op not in late and not is_view(op) and op.inputs]
    bases = view_bases(graph)
    reached: set[Tensor] = set()
    spine = []
    for op in work:
        if _is_layer(op) or any(bases.get(x, x) in reached for x in op.inputs):
            reached.update(op.outputs)
            spine.append(op)
    return spine or work


def _crossing_bytes(graph: Graph, spine: list[Op]) -> np.ndarray:
    bases = view_bases(graph)
    made = {x: index for index, op in enumerate(spine) for x in op.outputs}
    last_read = {bases.get(x, x): index for index, op in enumerate(spine) for x in op.inputs}
    changes = np.zeros(len(spine) + 1)
    for x, first in made.items():
        changes[first + 1] += x.nbytes
        changes[last_read.get(x, first) + 1] -= x.nbytes
    return np.cumsum(changes)


def _held_bytes(graph: Graph, spine: list[Op]) -> list[int]:
    """For each op, its results and the weights that it is the first to need."""
    producers = graph.producers()
    seen = {x for op in spine for x in op.outputs}
    held = []
    for op in spine:
        weights, pending = 0, list(op.inputs)
        while pending:
            if (x := pending.pop()) not in seen:
                seen.add(x)
                if x in producers:
                    pending += producers[x].inputs
                else:
                    weights += x.nbytes
        held.append(_COPIES_OF_A_WEIGHT * weights + sum(y.nbytes for y in op.outputs))
    return held


def _candidates(spine: list[Op], link: np.ndarray, parts: int) -> np.ndarray:
    """Both ends, and the narrowest cut between each layer and the next.

    With too few layers, any op may start a stage.
    """
    starts = [index for index, op in enumerate(spine) if _is_layer(op)]
    if len(starts) < parts:
        starts = list(range(len(spine)))
    starts = starts[:: -(-len(starts) // max(_MOST_CANDIDATES, 2 * parts))]
    # Of equal cuts the last is taken, so a layer keeps its bias and its activation function.
    inner = [stop - link[stop:start:-1].argmin() for start, stop in itertools.pairwise(starts)]
    return np.array([0, *inner, len(spine)])


def _between(totals: np.ndarray) -> np.ndarray:
    return totals[None, :] - totals[:, None]


def _cheapest_cuts(loads: list[np.ndarray]) -> list[int]:
    """`loads[k][i, j]` prices part k running from cut i to cut j. Gives the cuts and both ends."""
    count = loads[0].shape[1]
    backwards = np.where(_between(np.arange(count)) > 0, 0, np.inf)
    best = np.where(np.arange(count) == 0, 0, np.inf)
    starts = []
    for load in loads:
        totals = best[:, None] + load + backwards
        starts.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    cuts = [count - 1]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return cuts[::-1]
