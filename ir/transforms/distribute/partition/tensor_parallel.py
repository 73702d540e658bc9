"""Chooses cuts for a model with no shardings, so that the devices of a group share its weights.

Each axis of a product or a lookup that has a weight is spread as far as it goes. That of an MLP's
hidden layer, say, reaches both its weights, their gradients and their optimizer state. The spreads
that cost least for each byte of weight that they split are taken first.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Kind, Section, Tensor, Trait
from ipusim.ir.ports import Role
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.partition.cutting import Cutter, made_as, pass_on_terms
from ipusim.ir.transforms.distribute.partition.rewriting import Rewriter
from ipusim.ir.transforms.distribute.placement import Costs
from ipusim.ir.transforms.memory.batch_serialization import likely_batch
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Split, shard_spec
from ipusim.ir.transforms.memory.sharding.network import Cuts, Network, Node, forms_of, spread

Seed = tuple[Tensor, Split]


class _Choice(NamedTuple):
    cycles_per_byte: float
    number: int
    seed: Seed
    cuts: Cuts


def partition(program: Program, cutter: Cutter, costs: Costs) -> None:
    network = Network(program.main)
    chooser = _Chooser(program, network, cutter, costs)
    cuts = chooser.choose()
    if not cuts:
        program.note(
            f"tensor_parallel={cutter.count} has no effect: no weight of a product or a lookup has "
            "an axis that it divides. Every IPU of a group does the same work."
        )
    pass_on_terms(network, cuts)
    Rewriter(network, cuts, cutter.groups).run_on(program, cutter.axis)


class _Chooser:
    def __init__(self, program: Program, network: Network, cutter: Cutter, costs: Costs) -> None:
        self._network, self._cutter, self._costs = network, cutter, costs
        self._weights = _weights(program)
        given = likely_batch(program.main) if program.batch_is_guessed else program.batch_inputs()
        self._samples = set(given) - self._weights
        self._cuts: Cuts = {}

    def choose(self) -> Cuts:
        numbers, seen, queue = itertools.count(), set[Hashable](), []
        for seed in self._seeds():
            if seed not in seen:
                cuts = self._spread(seed)
                seen.update(pair for node, cut in cuts.items() for pair in forms_of(node, cut))
                queue += self._priced(seed, cuts, next(numbers))
        heapq.heapify(queue)
        while queue:
            choice = heapq.heappop(queue)
            if self._cuts.keys().isdisjoint(choice.cuts):
                self._cuts |= choice.cuts
                continue
            # What is left of it may still split a weight that no better choice has.
            for seed in self._left_of(choice.cuts):
                for rest in self._priced(seed, self._spread(seed), next(numbers)):
                    heapq.heappush(queue, rest)
        return self._cuts

    def _seeds(self) -> Iterator[Seed]:
        of_weights = set(self._weights)
        for node in self._network.nodes:
            operands = [x for x in node.inputs if not x.is_constant]
            if node.op and (node.op.has(Trait.PRODUCT) or node.op.has(Trait.LOOKUP)):
                for x in filter(of_weights.__contains__, operands):
                    yield from ((x, Split(axis)) for axis in reversed(range(x.rank)))
            if operands and of_weights.issuperset(operands):
                of_weights.update(node.outputs)

    def _left_of(self, cuts: Cuts) -> Iterator[Seed]:
        for node, cut in cuts.items():
            for x, form in (
                forms_of(node, cut) if not node.inputs and node not in self._cuts else ()
            ):
                if x in self._weights and x.rank > 1 and isinstance(form, Split):
                    yield x, form

    def _spread(self, seed: Seed) -> Cuts:
        def cut_at(node: Node, x: Tensor, split: Split) -> Cut | None:
            is_batch = not node.inputs and x in self._samples
            return None if node in self._cuts or is_batch else self._cutter.cut_at(node, x, split)

        return spread([seed], self._network.touching, cut_at)

    def _priced(self, seed: Seed, cuts: Cuts, number: int) -> list[_Choice]:
        weights = [
            y for node in cuts if not node.inputs for y in node.outputs if y in self._weights
        ]
        layers = [n for n in cuts if n.op and (n.op.has(Trait.PRODUCT) or n.op.has(Trait.LOOKUP))]
        if not weights or not layers:
            return []
        cycles = self._moved_bytes(cuts) / self._costs.ring_bytes_per_cycle
        cycles -= sum(node.runs * self._saved_cycles(node, cuts[node]) for node in layers)
        return [_Choice(cycles / sum(x.nbytes for x in weights), number, seed, cuts)]

    def _moved_bytes(self, cuts: Cuts) -> float:
        """With these cuts beside those that are chosen."""
        network, cutter, both = self._network, self._cutter, {**self._cuts, **cuts}
        moved = sum(map(cutter.inner_bytes, cuts, cuts.values()))
        sums = set()
        for x in {x for node in cuts for x in node.tensors if x in network.makers}:
            have, readers = made_as(network, both, x), network.readers.get(x, [])
            wants = {form for reader in readers for form in _wants(reader, both, x)}
            is_term = have and not isinstance(have, Split) and len(readers) == 1
            if is_term and readers[0].op and readers[0].op.kind == "add":  # joined before it moves
                total = _end_of_sum(network, readers[0])
                if total in sums:
                    continue
                sums.add(total)
            moved += network.makers[x].runs * cutter.moved_bytes(x, have, wants)
        return moved

    def _saved_cycles(self, node: Node, cut: Cut) -> int:
        op, count = node.op, self._cutter.count
        assert op is not None
        if not op.has(Trait.PRODUCT) or op.settings.section is Section.UPDATE:
            return 0
        e = Emitter(Graph("part"))
        e.settings = op.settings
        specs = (
            shard_spec(x.spec, form, count) for x, form in zip(op.inputs, cut.inputs, strict=True)
        )
        part = e.emit(op.kind, list(map(e.parameter, specs)), **{**op.attrs, **cut.attrs})
        return self._costs.of(op) - self._costs.of(part)


def _wants(reader: Node, cuts: Mapping[Node, Cut], x: Tensor) -> list[Form]:
    forms = cuts[reader].inputs if reader in cuts else [None] * len(reader.inputs)
    return [form for y, form in zip(reader.inputs, forms, strict=True) if y is x]


def _end_of_sum(network: Network, node: Node) -> Node:
    while len(readers := network.readers.get(node.outputs[0], [])) == 1:
        if not readers[0].op or readers[0].op.kind != "add":
            break
        node = readers[0]
    return node


def _weights(program: Program) -> set[Tensor]:
    """What stays on the device or, if nothing does, whatever is not the batch."""
    inputs = [x for x in program.main.inputs if x.rank and not program.port(x).per_replica]
    roles = (Role.WEIGHTS, Role.CONSTANT, None)
    held = {x for x in inputs if x.kind is Kind.VARIABLE and program.port(x).role in roles}
    batch = likely_batch(program.main) if program.batch_is_guessed else program.batch_inputs()
    return held or {x for x in program.main.inputs if x.rank} - set(batch)
