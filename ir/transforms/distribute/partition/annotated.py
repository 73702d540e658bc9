"""Chooses cuts from the user's shardings: every op follows its operands, and little data moves.

Where operands disagree there is a choice, which a beam search makes. Ops that nothing has reached
are then cut if their readers would only slice their results.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from ipusim.ir.axes import Reduce
from ipusim.ir.editing import rewrite
from ipusim.ir.graph import Tensor, Trait
from ipusim.ir.mesh import Sharding
from ipusim.ir.ops.shardings import Constraint, Manual
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.partition.cutting import Cutter, made_as, on_terms, whole
from ipusim.ir.transforms.distribute.partition.rewriting import Rewriter
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Split
from ipusim.ir.transforms.memory.sharding.network import Cuts, Network, Node

_SEARCHED_NODES, _WIDEST_BEAM = 40_000, 64  # the beam narrows as the network grows
_ROUNDS = 4  # in each, what a loop carries takes on the form in which the last round left it


def partition(program: Program, cutter: Cutter, later: Mapping[str, int]) -> None:
    """`later` has the sizes of the axes that are yet to be cut."""
    network = Network(program.main)
    search = _Search(network, cutter, dict(_pins(program, network, cutter, later)))
    cuts = search.settled()
    _draw_in(network, cutter, cuts, search.pins)
    Rewriter(network, cuts, cutter.groups).run_on(program, cutter.axis)
    for graph in program.graphs():
        rewrite(
            graph,
            lambda _, op: op.inputs if isinstance(op, Manual) and op.axis == cutter.axis else None,
        )


def _pins(
    program: Program, network: Network, cutter: Cutter, later: Mapping[str, int]
) -> Iterator[tuple[Node, Cut]]:
    """The cuts that the user has settled."""

    def form(x: Tensor, sharding: Sharding) -> Form:
        for axis, own in enumerate(sharding.spec):
            if own and cutter.axis in own:
                outer = own[: own.index(cutter.axis)]
                split = Split(axis, math.prod(later.get(name, 1) for name in outer))
                return split if cutter.divides(x, split) else None
        return None

    def is_settled(sharding: Sharding | None) -> bool:
        if sharding is None or not set(sharding.mesh) <= set(program.mesh):
            return False
        return None not in sharding.spec or any(cutter.axis in (own or ()) for own in sharding.spec)

    ends = [(x.name, node) for x, node in network.entries.items()]
    ends += zip(program.output_names, network.exits, strict=True)
    for name, node in ends:
        if (own := program.port(name).sharding) and is_settled(sharding := Sharding(*own)):
            given = form(node.tensors[0], sharding)
            yield node, Cut((given,) * len(node.inputs), (given,) * len(node.outputs))
    for node in network.nodes:
        op = node.op
        if isinstance(op, Constraint) and is_settled(sharding := Sharding(op.mesh, op.spec)):
            given = form(op.output, sharding)
            yield node, Cut((given,), (given,))
        elif isinstance(op, Manual) and op.axis == cutter.axis:
            outside = (each and Split(*each) for each in (op.scattered, op.gathered))
            yield node, Cut(*((each,) for each in outside))  # type: ignore[arg-type]


class _Way(NamedTuple):
    """Cuts for the nodes so far."""

    moved: float
    # The live tensors that are not whole: each one's form, and those that were made of it.
    live: dict[Tensor, tuple[Form, frozenset[Form]]]
    chosen: tuple[Node, Cut, "_Way"] | None = None


class _Search:
    def __init__(self, network: Network, cutter: Cutter, pins: Cuts) -> None:
        self._network, self._cutter, self.pins = network, cutter, pins
        self._width = min(_WIDEST_BEAM, 1 + _SEARCHED_NODES // max(1, len(network.nodes)))
        self._last = {x: node for node in network.nodes for x in node.tensors}
        self._starts: Cuts = {}  # for the joints at which a carried value starts whole

    def settled(self) -> Cuts:
        network = self._network
        for _ in range(_ROUNDS):
            cuts, known = self._best(), len(self._starts)
            for node in network.nodes:
                form = made_as(network, cuts, node.inputs[0]) if node.closes else None
                if node.closes and isinstance(form, Split):
                    start = network.makers[node.closes]
                    if start not in cuts and start not in self.pins:
                        self._starts[start] = self._cutter.cut_at(
                            start, node.closes, form
                        ) or whole(start)
            if len(self._starts) == known:
                break
        return cuts

    def _best(self) -> Cuts:
        ways = [_Way(0, {})]
        for node in self._network.nodes:
            options = [(way, cut) for way in ways for cut in self._options(node, way)]
            is_branching = len(options) > len(ways)
            ways = [self._extended(way, node, cut, is_branching) for way, cut in options]
            if is_branching:
                distinct: dict[Hashable, _Way] = {}
                for way in sorted(ways, key=lambda way: way.moved):
                    distinct.setdefault(frozenset(way.live.items()), way)
                ways = list(distinct.values())[: self._width]
        cuts, way = {}, min(ways, key=lambda way: way.moved)
        while way.chosen:
            node, cut, way = way.chosen
            if any(cut.inputs) or any(cut.outputs):
                cuts[node] = cut
        return cuts

    def _options(self, node: Node, way: _Way) -> list[Cut]:
        def form(x: Tensor) -> Form:
            return way.live[x][0] if x in way.live else None

        if node in self.pins:
            return [self.pins[node]]
        if node.closes:
            return [Cut((form(node.closes),), ())]
        forms = list(map(form, node.inputs))
        splits = [(x, f) for x, f in zip(node.inputs, forms, strict=True) if isinstance(f, Split)]
        if not splits:
            return [self._starts.get(node) or on_terms(self._network, node, forms) or whole(node)]
        cuts = [self._cutter.cut_at(node, x, split) for x, split in splits]
        is_plain = cuts[0] and cuts.count(cuts[0]) == len(cuts)
        if not is_plain or (node.op and node.op.has(Trait.PRODUCT)):
            cuts += self._cutter.all_cuts(node)
        found = [cut or whole(node) for cut in cuts]
        return list({(cut.inputs, cut.outputs): cut for cut in found}.values())

    def _extended(self, way: _Way, node: Node, cut: Cut, is_branching: bool) -> _Way:
        live = dict(way.live) if is_branching else way.live
        moved = way.moved + self._cutter.inner_bytes(node, cut)
        for x, want in zip(node.inputs, cut.inputs, strict=True):
            if x in live:
                have, made = live[x]
                before, after = (
                    self._cutter.moved_bytes(x, have, each) for each in (made, {*made, want})
                )
                moved += node.runs * (after - before)
                live[x] = have, made | {want} - {have}
        live.update(
            (y, (form, frozenset()))
            for y, form in zip(node.outputs, cut.outputs, strict=True)
            if form
        )
        for x in node.tensors:
            if self._last[x] is node:
                live.pop(x, None)
        return _Way(moved, live, (node, cut, way._replace(live={})))


def _draw_in(network: Network, cutter: Cutter, cuts: Cuts, pins: Mapping[Node, Cut]) -> None:
    free_exits = set(network.exits) - pins.keys()
    for node in reversed(network.nodes):
        if node in cuts or node in pins:
            continue
        wanted = {
            (y, cuts[reader].inputs[n] if reader in cuts else None)
            for y in node.outputs
            for reader in network.readers.get(y, ())
            for n, x in enumerate(reader.inputs)
            if x is y and reader not in free_exits
        }
        y, split = next(
            iter(sorted(wanted, key=lambda pair: node.outputs.index(pair[0]))), (None, None)
        )
        is_carried = y and any(each.closes for x in node.outputs for each in network.touching[x])
        if not y or not isinstance(split, Split) or is_carried:
            continue
        cut = cutter.cut_at(node, y, split)
        if cut and not cutter.inner_bytes(node, cut):
            agrees = wanted <= set(zip(node.outputs, cut.outputs, strict=True))
            operands = zip(
                (made_as(network, cuts, x) for x in node.inputs), cut.inputs, strict=True
            )
            if agrees and all(
                have in (None, want) or isinstance(have, Reduce) for have, want in operands
            ):
                cuts[node] = cut
    for end in free_exits:
        form = made_as(network, cuts, end.inputs[0])
        cuts[end] = Cut((form if isinstance(form, Split) else None,), ())
