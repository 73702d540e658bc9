"""Places the ops that have no place yet beside the data that they work on.

So a loss follows the last layer, a cast its weight, and an optimizer's ops and state the gradient.
"""

import itertools
from collections.abc import Iterable

from ipusim.ir.editing import Emitter, rewrite, unshared
from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.control import Control
from ipusim.ir.ops.exchange import IpuCopy
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.transforms.distribute.placement.places import (
    Place,
    after_the_loss,
    busiest_first,
    depth,
    move,
    ops_inside,
    place_of,
)

Homes = dict[Tensor, Place]


def follow(graph: Graph, default: Place) -> None:
    """Place every op.

    An op with subgraphs is left without a place if it spans several. Its own ops then have theirs.
    """
    _Follower(graph, default).run({}, {})


def _earliest(places: Iterable[Place | None]) -> Place | None:
    return min(filter(None, places), key=depth, default=None)


def _latest(places: Iterable[Place | None]) -> Place | None:
    return max(filter(None, places), key=depth, default=None)


def _lower(limits: Homes, x: Tensor, place: Place | None) -> None:
    if place and (x not in limits or depth(place) <= depth(limits[x])):
        limits[x] = place


class _Follower:
    def __init__(self, graph: Graph, default: Place) -> None:
        self._graph, self._default = graph, default
        self._late = after_the_loss(graph)
        self._homes: Homes = {}
        self._last_read: Homes = {}  # by the forward pass
        self._spanning: dict[Op, list[Place | None]] = {}  # with where each operand is wanted
        self._scattered: dict[Op, list[Place]] = {}  # collectives with operands in several places
        # Of subgraphs: the places of their ops, and whether they copy between IPUs.
        self._insides: dict[tuple[Graph, ...], tuple[set[Place | None], bool]] = {}

    def run(self, given: Homes, wanted: Homes) -> Homes:
        """Says where tensors lie. `given` says so of some inputs, and `wanted` of some results."""
        graph = self._graph
        self._homes.update(given)
        for op in graph.ops:
            if isinstance(op, Control) and not isinstance(op, Composite):
                self._look_inside(op)
        limits = self._first_needs()
        self._homes.update((x, limits[x]) for x in graph.inputs if x in limits)
        for op in graph.ops:
            if not self._is_placed(op):
                self._follow_operands(op, _earliest(map(limits.get, op.outputs)))
            self._record(op)
        unplaced = [op for op in graph.ops if not self._is_placed(op)]
        self._follow_readers(wanted, unplaced)
        for op in unplaced:
            if not self._is_placed(op):
                move(op, _latest(map(self._homes.get, op.inputs)) or self._default)
                self._record(op)
        if self._scattered:
            rewrite(graph, self._split_collective)
        return self._homes

    def _is_placed(self, op: Op) -> bool:
        return op.settings.ipu is not None or op in self._spanning

    def _wants(self, op: Op) -> Iterable[tuple[Tensor, Place | None]]:
        if op in self._spanning:
            return zip(op.inputs, self._spanning[op], strict=True)
        operands = op.inputs[:2] if isinstance(op, Gradient) else op.inputs
        return zip(operands, itertools.repeat(place_of(op)))

    def _look_inside(self, op: Control) -> None:
        own, graphs = place_of(op), op.subgraphs
        if graphs not in self._insides:  # a pipeline calls each stage's graph many times
            inner = ops_inside(op)
            self._insides[graphs] = (
                {place_of(each) for each in inner if place_of(each) or not each.subgraphs},
                any(isinstance(each, IpuCopy) for each in inner),
            )
        found, has_copies = self._insides[graphs]
        places = {place or own for place in found} - {None}
        if len(places) > 1 or has_copies:
            self._insides.clear()
            self._span(op, [None] * len(op.inputs))
        elif places:
            move(op, places.pop())

    def _span(self, op: Control, known: list[Place | None]) -> None:
        default = place_of(op) or self._default
        move(op, None)
        selector, wants = op.selection(known)
        for graph in busiest_first(op):
            is_body = graph in op.bodies
            results = list(zip(op.outputs, graph.outputs, strict=True)) if is_body else []
            given = {x: home for x, home in zip(graph.inputs, wants, strict=True) if home}
            wanted = {x: self._homes[outer] for outer, x in results if outer in self._homes}
            homes = _Follower(graph, default).run(given, wanted)
            wants = list(map(homes.get, graph.inputs))
            self._spanning[op] = [*selector, *wants]
            for outer, x in results:
                if x in homes:
                    self._homes.setdefault(outer, homes[x])

    def _first_needs(self) -> Homes:
        """The earliest placed forward op that needs each tensor, directly or through others."""
        limits: Homes = {}
        for op in reversed(self._graph.ops):
            if op not in self._late:
                inherited = None if self._is_placed(op) else _earliest(map(limits.get, op.outputs))
                for x, place in self._wants(op):
                    _lower(limits, x, place or inherited)
        return limits

    def _follow_operands(self, op: Op, limit: Place | None) -> None:
        """Place an op if its operands say where. `limit` is the first place that needs it."""
        homes = self._homes
        known = [x for x in op.inputs if x in homes and not x.is_constant]
        size = max((y.size for y in op.outputs), default=0)
        largest = max(known, key=lambda x: x.size, default=None)
        if op not in self._late:
            # What grows, such as a mask or random bits, is made where it is needed.
            grows = largest is None or largest.size < size
            move(op, limit if limit and grows else _latest(homes[x] for x in known))
        elif isinstance(op, Gradient):
            move(op, homes.get(op.inputs[0], self._default))
        elif largest is None or largest.size <= 1 < size:
            return
        elif op.has(Trait.COLLECTIVE) and len({homes[x] for x in known}) > 1:
            move(op, homes[largest])
            self._scattered[op] = [homes.get(x, homes[largest]) for x in op.inputs]
        elif largest.size <= 1:
            move(op, _latest(homes[x] for x in known))
        elif op.settings.section is Section.BACKWARD:
            # A gradient moves back a stage on meeting something that only that stage had.
            move(op, _earliest(self._last_read.get(x, homes[x]) for x in known if x.size > 1))
        elif isinstance(op, Control) and len({homes[x] for x in known if x.size > 1}) > 1:
            op.map_subgraphs(unshared)
            self._span(op, [homes.get(x) for x in op.inputs])
        else:
            move(op, homes[largest])

    def _record(self, op: Op) -> None:
        place = place_of(op)
        if isinstance(op, Gradient):
            wrt = zip(op.wrt, op.outputs, strict=True)
            self._homes.update((dx, self._homes[x]) for x, dx in wrt if x in self._homes)
        elif op in self._scattered:
            self._homes.update(zip(op.outputs, self._scattered[op], strict=True))
        elif place:
            result = Place(None, op.destination) if isinstance(op, IpuCopy) else place
            for y in op.outputs:
                self._homes[y] = result
            if op not in self._late:
                for x in (*op.inputs, *op.outputs):
                    self._homes.setdefault(x, place)
                    if x not in self._last_read or depth(place) >= depth(self._last_read[x]):
                        self._last_read[x] = place

    def _follow_readers(self, wanted: Homes, unplaced: list[Op]) -> None:
        homes = self._homes
        homeless = {y for op in unplaced for y in op.outputs}
        homeless.update(x for x in self._graph.inputs if x not in homes)
        wanted |= {new: homes[old] for old, new in self._graph.updates.items() if old in homes}
        for op in reversed(self._graph.ops):
            if not self._is_placed(op):
                move(op, _earliest(map(wanted.get, op.outputs)))
                self._record(op)
            if not homeless.isdisjoint(op.inputs):
                for x, place in self._wants(op):
                    _lower(wanted, x, place)
        homes.update((x, wanted[x]) for x in self._graph.inputs if x in wanted and x not in homes)

    def _split_collective(self, e: Emitter, op: Op) -> list[Tensor] | None:
        if op not in self._scattered:
            return None
        results, places = list(op.outputs), self._scattered[op]
        for place in dict.fromkeys(places):
            chosen = [i for i, each in enumerate(places) if each == place]
            part = e.emit(op.kind, [op.inputs[i] for i in chosen], **op.attrs)
            move(part, place)
            for i, result in zip(chosen, part.outputs, strict=True):
                results[i], self._homes[result] = result, place
        return results
