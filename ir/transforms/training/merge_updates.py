"""Merges the updates of several weights into one update of their concatenation.

The pass knows no optimizer. It finds chains of elementwise ops in the update section that do the
same arithmetic with the same scalars, and that cannot depend on one another.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ipusim.ir.dependencies import constrained, predecessors, sorted_ops
from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

_Chain = list[Op]


@dataclass(frozen=True)
class MergeUpdates(Pass):
    """No merged tensor exceeds `threshold_bytes`. With None, all that can merge do."""

    threshold_bytes: int | None = None

    follows = ("Autodiff", "ShardOptimizerState")
    precedes = ("Offload", "MainLoops")

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            self._merge(graph)

    def _merge(self, graph: Graph) -> None:
        alike: dict[Hashable, list[_Chain]] = {}
        for level, chain in _chains(graph):
            alike.setdefault((level, _signature(chain)), []).append(chain)
        batches = [b for chains in alike.values() for b in self._batches(chains) if len(b) > 1]
        if not batches:
            return
        merged = {op for batch in batches for chain in batch for op in chain}
        needed = _read_outside(graph, batches)
        graph.ops = [op for op in graph.ops if op not in merged]
        for batch in batches:
            _emit_merged(Emitter(graph), batch, needed)
        graph.ops = sorted_ops(graph)

    def _batches(self, chains: list[_Chain]) -> Iterator[list[_Chain]]:
        batch: list[_Chain] = []
        total = 0
        for chain in chains:
            size = max(op.output.nbytes for op in chain)
            if self.threshold_bytes is not None and total + size > self.threshold_bytes:
                yield batch
                batch, total = [], 0
            batch.append(chain)
            total += size
        yield batch


def _chains(graph: Graph) -> list[tuple[int, _Chain]]:
    """Connected elementwise ops, with a level that rises along every path between two chains."""
    ordered = constrained(graph)
    before = predecessors(graph)
    levels: dict[Op, int] = {}
    leaders: dict[Op, Op] = {}

    def leader(op: Op) -> Op:
        while leaders[op] is not op:
            leaders[op] = leaders[leaders[op]]
            op = leaders[op]
        return op

    for op in graph.ops:
        mergeable = _is_flat(op) and op not in ordered
        links = [p for p in before[op] if mergeable and p in leaders and p.settings == op.settings]
        levels[op] = max(
            (
                levels[p] + (p.settings.section is Section.UPDATE and p not in links)
                for p in before[op]
            ),
            default=0,
        )
        if mergeable:
            leaders[op] = op
            for earlier in links:
                if levels[earlier] == levels[op]:
                    leaders[leader(earlier)] = leader(op)

    chains: dict[Op, _Chain] = {}
    for op in list(leaders):
        chains.setdefault(leader(op), []).append(op)
    return [(levels[head], chain) for head, chain in chains.items()]


def _is_flat(op: Op) -> bool:
    """True for an update op that would do the same on its operands flattened."""
    if op.settings.section is not Section.UPDATE or not op.has(Trait.ELEMENTWISE):
        return False
    shape = op.output.shape
    return bool(shape) and all(tensor.shape in ((), shape) for tensor in op.inputs)


def _signature(chain: _Chain) -> Hashable:
    numbers: dict[Tensor, int] = {}

    def describe(tensor: Tensor) -> Hashable:
        if tensor.shape:
            return numbers.setdefault(tensor, len(numbers)), tensor.dtype
        if tensor.is_constant and tensor.data is not None:
            return tensor.data.tobytes(), tensor.dtype
        return tensor

    return tuple(
        (op.kind, tuple(op.attrs.items()), op.settings, *map(describe, (*op.inputs, op.output)))
        for op in chain
    )


def _read_outside(graph: Graph, batches: list[list[_Chain]]) -> set[Tensor]:
    home = {op: chain[0] for batch in batches for chain in batch for op in chain}
    producers = graph.producers()
    return set(graph.results) | {
        tensor
        for op in graph.ops
        for tensor in op.inputs
        if tensor in producers and home.get(producers[tensor]) is not home.get(op)
    }


def _emit_merged(emitter: Emitter, batch: list[_Chain], needed: set[Tensor]) -> None:
    """The results that are read elsewhere stay the same tensors, made by new ops."""
    emitter.settings, emitter.origin = batch[0][0].settings, batch[0][0].origin
    whole: dict[Tensor, Tensor] = {}
    for twins in zip(*batch, strict=True):
        first = twins[0]
        for parts in zip(*(op.inputs for op in twins), strict=True):
            if parts[0].shape and parts[0] not in whole:
                flat = [emitter.reshape(part, (part.size,)) for part in parts]
                whole[parts[0]] = emitter.op("concat", *flat, axis=0)
        inputs = [whole.get(tensor, tensor) for tensor in first.inputs]
        result = whole[first.output] = emitter.op(first.kind, *inputs, **first.attrs)
        start = 0
        for op in twins:
            stop = start + op.output.size
            if op.output in needed:
                part = emitter.slice_axis(result, 0, start, stop)
                emitter.emit("reshape", [part], shape=op.output.shape).outputs = [op.output]
            start = stop
