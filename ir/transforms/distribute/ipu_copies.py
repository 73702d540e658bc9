"""Makes every move of a tensor between the IPUs of a replica an explicit `ipu_copy`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, unshared
from ipusim.ir.graph import Graph, Op, Tensor, changed
from ipusim.ir.ops.control import Control
from ipusim.ir.ops.exchange import IpuCopy
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.placement.places import busiest_first
from ipusim.ir.transforms.distribute.repeat import is_free, repeat_for_readers, take_settings

Ipus = list[int | None]  # None where any will do


@dataclass(frozen=True)
class InsertIpuCopies(Pass):
    """An input lies with its first reader, and a next value returns there.

    What a loop needs on a second IPU on every trip, such as a tied weight, is copied before it.
    """

    follows = ("PlaceOps", "MainLoops", "Pipeline")

    def run(self, program: Program) -> None:
        main = program.main
        if len({op.settings.ipu for op in program.ops()} - {None}) > 1:
            router = _Router(main, {})
            router.route(list(main.updates.items()))
            main.updates = {old: router.at_home(new, old) for old, new in main.updates.items()}


@dataclass(frozen=True)
class _Interface:
    """How to call subgraphs that span IPUs."""

    graphs: dict[Graph, Graph]  # the routed copy of each
    operands: Ipus
    extras: list[tuple[int, int]]  # operands to pass again: the position, and the other IPU
    results: Ipus


class _Router:
    def __init__(self, graph: Graph, interfaces: dict[Hashable, _Interface]) -> None:
        self._graph, self._interfaces = graph, interfaces
        self._e = Emitter(graph)
        self._makers: dict[Tensor, Op] = {}
        self._copies: dict[tuple[Tensor, int], Tensor] = {}
        self.homes: dict[Tensor, int] = {}
        self.shared: dict[Tensor, int] = {}  # inputs that the caller can pass again, by position
        self.extras: list[tuple[int, int]] = []

    def route(self, carried: Sequence[tuple[Tensor, Tensor]]) -> None:
        """`carried` pairs inputs with their next values."""
        graph = self._graph
        repeat_for_readers(graph, lambda op: op.settings.ipu, lambda op, _: is_free(op), _adopt)
        self._makers = graph.producers()
        for old, new in carried:
            maker = self._makers.get(new)
            if maker and not isinstance(maker, IpuCopy) and maker.settings.ipu is not None:
                self.homes.setdefault(old, maker.settings.ipu)
        originals, graph.ops = graph.ops, []
        for op in originals:
            self._e.settings, self._e.origin = op.settings, op.origin
            wants, results = self._ends(op)
            op.inputs = list(map(self.bring, op.inputs, wants))
            for y, ipu in zip(op.outputs, results, strict=True):
                if ipu is not None:
                    self.homes[y] = ipu
            graph.ops.append(op)

    def at_home(self, new: Tensor, old: Tensor) -> Tensor:
        if old not in self.homes and new in self.homes:
            self.homes[old] = self.homes[new]
        return self.bring(new, self.homes.get(old))

    def bring(self, x: Tensor, ipu: int | None) -> Tensor:
        # Every IPU that reads a constant holds it.
        if ipu is None or x.is_constant or self.homes.setdefault(x, ipu) == ipu:
            return x
        if (x, ipu) not in self._copies:
            if x in self.shared:
                self.extras.append((self.shared[x], ipu))
                copy = self._e.parameter(x.spec)
            else:
                source = self.homes[x]
                with self._e.like(self._makers.get(x), ipu=source, tile_set="compute"):
                    copy = self._e.op("ipu_copy", x, source=source, destination=ipu)
            self._copies[x, ipu], self.homes[copy] = copy, ipu
        return self._copies[x, ipu]

    def _ends(self, op: Op) -> tuple[Ipus, Ipus]:
        """Where an op wants its operands, and where it leaves its results."""
        source = destination = op.settings.ipu
        if isinstance(op, IpuCopy):
            source, destination = op.source, op.destination
        elif isinstance(op, Control) and source is None:
            key = op.kind, op.subgraphs, op.carried, op.sliced
            if key not in self._interfaces:
                self._interfaces[key] = self._route_inside(op)
            interface = self._interfaces[key]
            op.map_subgraphs(interface.graphs.__getitem__)
            op.inputs = [*op.inputs, *(op.inputs[position] for position, _ in interface.extras)]
            return [*interface.operands, *(ipu for _, ipu in interface.extras)], interface.results
        return [source] * len(op.inputs), [destination] * len(op.outputs)

    def _route_inside(self, op: Control) -> _Interface:
        anywhere: Ipus = [None] * len(op.inputs)
        selector, operands = op.selection(anywhere)
        results: Ipus = [None] * len(op.outputs)
        graphs, extras = {}, []
        for original in busiest_first(op):
            graph = graphs[original] = unshared(original)
            inputs = list(graph.inputs)
            inner = _Router(graph, self._interfaces)
            inner.homes = {x: i for x, i in zip(inputs, operands, strict=True) if i is not None}
            if len(op.subgraphs) == 1:
                inner.shared = {x: i for i, x in op.parts(list(enumerate(inputs))).captured}
            is_body = original in op.bodies
            pairs = op.carries(graph) if is_body else []
            inner.route(pairs)
            if is_body:
                rest = op.result_parts(graph.outputs).rest
                following = [inner.at_home(new, old) for old, new in pairs]
                graph.outputs = list(map(inner.bring, [*following, *rest], results))
                ends = [*op.parts(inputs).carried, *op.result_parts(graph.outputs).rest]
                results = [inner.homes.get(x, ipu) for x, ipu in zip(ends, results, strict=True)]
            operands, extras = [inner.homes.get(x) for x in inputs], inner.extras
        return _Interface(graphs, [*selector, *operands], extras, results)


def _adopt(copy: Op, original: Op, reader: Op) -> None:
    take_settings(copy, original, reader)
    copy.settings = changed(copy.settings, tile_set=original.settings.tile_set)
