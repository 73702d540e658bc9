"""Merges the updates of several weights into one update of their concatenation.

The pass knows no optimizer. It finds chains of elementwise ops in the update section that do the
same arithmetic with the same scalars, and that cannot depend on one another.
"""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ipusim.ir.dependencies import constrained, predecessors, sorted_ops
from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Section, Tensor, Trait
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

_Chain = list[Op]


class _Piece(NamedTuple):
    """Some consecutive elements of a chain's tensors."""

    chain: _Chain
    start: int
    stop: int


def _whole(chain: _Chain) -> _Piece:
    return _Piece(chain, 0, chain[0].output.size)


@dataclass(frozen=True)
class MergeUpdates(Pass):
    """With no threshold, all that can merge do. Otherwise the `rule` says how groups end:

    - "within": before the weight that would take them past the threshold.
    - "tight": exactly at it, in the middle of a weight if need be.
    - "loose": with the weight that passes it, or passes the memory that the backward pass has
      freed by then, plus `bytes_at_peak`.
    """

    threshold_bytes: int | None = None
    rule: Literal["within", "tight", "loose"] = "within"
    bytes_at_peak: int = 0

    follows = ("Autodiff", "ShardOptimizerState")
    precedes = ("Offload", "MainLoops")

    def run(self, program: Program) -> None:
        merged = [self._merge(graph) for graph in program.graphs()]
        if not any(merged):
            program.note(
                "merge_updates has no effect: no two of a trainer's weights are updated alike"
                + ("." if self.threshold_bytes is None else " and fit the threshold together.")
            )

    def _merge(self, graph: Graph) -> bool:
        """Whether anything merged."""
        alike: dict[Hashable, list[_Chain]] = {}
        for level, chain in _chains(graph):
            alike.setdefault((level, _signature(chain)), []).append(chain)
        classes = [chains for chains in alike.values() if len(chains) > 1]
        if self.rule == "loose":
            groups = list(self._loose(graph, classes))
        else:
            groups = [group for chains in classes for group in self._groups(chains)]
        batches = [b for b in groups if len(b) > 1 or (b and b[0] != _whole(b[0].chain))]
        if not batches:
            return False
        chains = [piece.chain for batch in batches for piece in batch]
        merged = {op for chain in chains for op in chain}
        parts: dict[Tensor, list[Tensor]] = {y: [] for y in _read_outside(graph, chains)}
        graph.ops = [op for op in graph.ops if op not in merged]
        for batch in batches:
            _emit_merged(Emitter(graph), batch, parts)
        graph.ops = sorted_ops(graph)
        return True

    def _groups(self, chains: list[_Chain]) -> Iterator[list[_Piece]]:
        limit = self.threshold_bytes
        group: list[_Piece] = []
        total = 0
        for chain in chains:
            piece, itemsize = _whole(chain), max(op.output.dtype.itemsize for op in chain)
            while limit is not None and total + (piece.stop - piece.start) * itemsize > limit:
                fitting = max(limit - total, 0) // itemsize if self.rule == "tight" else 0
                if fitting:
                    group.append(piece._replace(stop=piece.start + fitting))
                    piece = piece._replace(start=piece.start + fitting)
                elif not group:
                    break
                yield group
                group, total = [], 0
            group.append(piece)
            total += (piece.stop - piece.start) * itemsize
        yield group

    def _loose(self, graph: Graph, classes: list[list[_Chain]]) -> Iterator[list[_Piece]]:
        """While too much is waiting, the class that has most is updated."""
        assert self.threshold_bytes is not None
        freed = _freed_before(graph)
        arrivals = [
            (max(freed.get(x, 0) for op in chain for x in op.inputs), number, chain)
            for number, chains in enumerate(classes)
            for chain in chains
        ]
        pending: list[list[_Chain]] = [[] for _ in classes]
        sizes = [0] * len(classes)
        for room, number, chain in sorted(arrivals, key=lambda each: each[0]):
            pending[number].append(chain)
            sizes[number] += max(op.output.nbytes for op in chain)
            while sum(sizes) > min(self.threshold_bytes, room + self.bytes_at_peak):
                most = sizes.index(max(sizes))
                yield list(map(_whole, pending[most]))
                pending[most], sizes[most] = [], 0
        yield from (list(map(_whole, chains)) for chains in pending)


def _freed_before(graph: Graph) -> dict[Tensor, int]:
    """For each gradient and what follows from it: the bytes of activations released by then."""
    by_section = {s: [op for op in graph.ops if op.settings.section is s] for s in Section}
    made = {y for op in by_section[Section.FORWARD] for y in op.outputs}
    last_readers = {x: op for op in by_section[Section.BACKWARD] for x in op.inputs if x in made}
    freed: dict[Tensor, int] = {}
    total = 0
    for op in by_section[Section.BACKWARD]:
        total += sum(x.nbytes for x in set(op.inputs) if last_readers.get(x) is op)
        freed.update(dict.fromkeys(op.outputs, total))
    for op in by_section[Section.UPDATE]:
        latest = max((freed.get(x, 0) for x in op.inputs), default=0)
        freed.update(dict.fromkeys(op.outputs, latest))
    return freed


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


def _read_outside(graph: Graph, chains: list[_Chain]) -> set[Tensor]:
    home = {op: chain[0] for chain in chains for op in chain}
    producers = graph.producers()
    return set(graph.results) | {
        tensor
        for op in graph.ops
        for tensor in op.inputs
        if tensor in producers and home.get(producers[tensor]) is not home.get(op)
    }


def _emit_merged(e: Emitter, batch: list[_Piece], parts: dict[Tensor, list[Tensor]]) -> None:
    """The results that are read elsewhere stay the same tensors, made of their `parts`."""
    e.settings, e.origin = batch[0].chain[0].settings, batch[0].chain[0].origin
    edges = list(itertools.accumulate((stop - start for _, start, stop in batch), initial=0))
    whole: dict[Tensor, Tensor] = {}
    for twins in zip(*(piece.chain for piece in batch), strict=True):
        first = twins[0]
        for operands in zip(*(op.inputs for op in twins), strict=True):
            if operands[0].shape and operands[0] not in whole:
                flat = [
                    e.slice_axis(e.reshape(x, (x.size,)), 0, start, stop)
                    for x, (_, start, stop) in zip(operands, batch, strict=True)
                ]
                whole[operands[0]] = e.op("concat", *flat, axis=0)
        inputs = [whole.get(tensor, tensor) for tensor in first.inputs]
        result = whole[first.output] = e.op(first.kind, *inputs, **first.attrs)
        for op, piece, span in zip(twins, batch, itertools.pairwise(edges), strict=True):
            if (own := parts.get(op.output)) is not None:
                own.append(e.slice_axis(result, 0, *span))
                if piece.stop == op.output.size:
                    joined = e.op("concat", *own, axis=0) if len(own) > 1 else own[0]
                    e.emit("reshape", [joined], shape=op.output.shape).outputs = [op.output]
