"""Runs of ops that stand for one library op, and their replacement by a composite op."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

from ipusim.ir.editing import extract, substitute_results
from ipusim.ir.graph import Graph, Op, Origin, Section, Settings, Tensor, Trait
from ipusim.ir.ops.composites import Composite
from ipusim.ir.ops.movement import Broadcast
from ipusim.ir.transforms.simplify.merge_duplicates import content


@dataclass(frozen=True)
class Region:
    """The ops, in order, that make the library op `name` of `source`. The last gives its result."""

    name: str
    source: Tensor
    ops: list[Op]
    gradient: bool = False

    @property
    def result(self) -> Tensor:
        return self.ops[-1].outputs[0]


def is_backward(op: Op) -> bool:
    """Of the backward pass proper, which a repeated forward op is not."""
    return op.settings.section is Section.BACKWARD and not op.settings.recomputed


def _spreads_seed(op: Op) -> bool:
    """The gradient of a sum or a mean is a fill too, but one that has to be followed."""
    if not isinstance(op, Broadcast) or not is_backward(op):
        return False
    return op.inputs[0].data is None or bool(op.inputs[0].data.any())


class Survey:
    """Who makes and who reads each tensor of a graph, kept up to date as regions are fused."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers, self.consumers = graph.producers(), graph.consumers()
        self.position = {op: index for index, op in enumerate(graph.ops)}
        self.results = set(graph.results)
        # What is made of small constants alone, such as a broadcast zero.
        self.fixed: set[Op] = set()
        for op in graph.ops:
            is_plain = op.has(Trait.ELEMENTWISE) or op.has(Trait.VIEW)
            if is_plain and all(map(self.is_fixed, op.inputs)) and not _spreads_seed(op):
                self.fixed.add(op)

    def is_fixed(self, x: Tensor) -> bool:
        return (x.is_constant and x.size == 1) or self.producers.get(x) in self.fixed

    def readers(self, x: Tensor) -> list[Op]:
        return self.consumers.get(x, [])

    def base(self, x: Tensor) -> Tensor:
        """What a tensor is a view of."""
        while (op := self.producers.get(x)) and op.has(Trait.VIEW):
            x = op.inputs[0]
        return x

    def ancestry(self, tensors: Iterable[Tensor], follows: Callable[[Op], object]) -> list[Op]:
        """The ops that make `tensors`, in order, as far back as `follows` allows."""
        found: set[Op] = set()
        pending = list(tensors)
        while pending:
            op = self.producers.get(pending.pop())
            if op and op not in found and (op in self.fixed or follows(op)):
                found.add(op)
                pending += op.inputs
        return sorted(found, key=self.position.__getitem__)

    def varying(self, region: Region) -> set[Tensor]:
        """The tensors of a region that depend on its source."""
        found = {region.source}
        for op in region.ops:
            if not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return found

    def fuse(self, region: Region, first: Tensor, others: Sequence[Tensor]) -> Composite | None:
        """Put a composite op in the place of the region's last op, with `first` as an operand.

        It also gives those of `others` that are read elsewhere. The region's other ops stay, to
        be pruned if nothing needs them.
        """
        last, members = region.ops[-1], set(region.ops)
        outside = {y: [op for op in self.readers(y) if op not in members] for y in others}
        given = [y for y in others if y is not region.result and (outside[y] or y in self.results)]
        operands = _operands(region.ops, first)
        if not self._sink([op for y in given for op in outside[y]], last, operands):
            return None
        body = anonymous(extract(region.name, region.ops, operands, [region.result, *given]))
        twins = {y: Tensor(*y.spec, purpose=y.purpose) for y in given}
        attrs = {"name": region.name, "body": body, "gradient": region.gradient}
        fused = Op("composite", operands, [region.result, *twins.values()], attrs)
        assert isinstance(fused, Composite)
        fused.settings, fused.origin = last.settings, last.origin
        self._replace(last, fused)
        for old, new in twins.items():
            new.name, old.name = old.name, ""
            self.consumers[new] = outside[old]
            self.consumers[old] = [op for op in self.readers(old) if op in members]
            for op in outside[old]:
                op.inputs = [new if x is old else x for x in op.inputs]
        if not self.results.isdisjoint(twins):
            substitute_results(self.graph, twins)
            self.results = set(self.graph.results)
        return fused

    def _replace(self, old: Op, new: Op) -> None:
        index = self.position[new] = self.position[old]
        self.graph.ops[index] = new
        self.producers.update(dict.fromkeys(new.outputs, new))
        for x in dict.fromkeys(old.inputs):
            self.consumers[x] = [op for op in self.readers(x) if op is not old]
        for x in new.inputs:
            self.consumers.setdefault(x, []).append(new)

    def _sink(self, readers: Collection[Op], last: Op, operands: Collection[Tensor]) -> bool:
        """Move `readers`, and what depends on them, behind `last`, if it needs none of them."""
        stop = self.position[last] + 1
        start = min((self.position[op] for op in readers), default=stop)
        window, moved = self.graph.ops[start:stop], set(readers)
        for op in window[:-1]:
            if any(self.producers.get(x) in moved for x in op.inputs):
                moved.add(op)
        is_free = not any(op.resources for op in window if op in moved)
        if not is_free or any(self.producers.get(x) in moved for x in operands):
            return False
        if window and not any(op.after for op in window):
            self.graph.ops[start:stop] = window = sorted(window, key=moved.__contains__)
            self.position.update((op, index) for index, op in enumerate(window, start))
            return True
        return not window


def anonymous(body: Graph) -> Graph:
    """`body`, with nothing left in it that belongs to one place in the program."""
    for op in body.ops:
        op.settings, op.origin = Settings(), Origin()
    for x in body.tensors():
        x.name, x.purpose = "", None
    return body


def _operands(ops: Sequence[Op], first: Tensor) -> list[Tensor]:
    """Scalar constants stay in the body. Larger ones are operands, as weights are."""
    made = {y for op in ops for y in op.outputs}
    read = dict.fromkeys([first, *(x for op in ops for x in op.inputs)])
    return [x for x in read if x is first or not (x in made or (x.is_constant and x.size == 1))]


def share_bodies(graphs: Iterable[Graph]) -> None:
    """Give equal composite ops one body, which passes then work on once."""
    by_content: dict[Hashable, Graph] = {}
    shared: dict[Graph, Graph] = {}
    for op in (op for graph in graphs for op in graph.ops if isinstance(op, Composite)):
        if op.body not in shared:
            key = op.body.name, content(op.body), *(each.settings for each in op.body.ops)
            shared[op.body] = by_content.setdefault(key, op.body)
        op.body = shared[op.body]
