"""Makes one collective of two or more that follow each other along different axes of a mesh."""

import math

import numpy as np

from ipusim.ir.editing import Emitter, rewrite, with_entry
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.exchange import Groups
from ipusim.ir.ops.shardings import Cutting, Reshard
from ipusim.ir.transforms.memory.sharding import pieces
from ipusim.ir.transforms.memory.sharding.forms import Split
from ipusim.ir.transforms.simplify.prune import prune


def shorten_chains(graph: Graph) -> None:
    makers, uses = graph.producers(), graph.reads()

    def rule(e: Emitter, op: Op) -> list[Tensor] | None:
        chain: list[Reshard] = []
        link: Op | None = op
        while isinstance(link, Reshard) and not link.is_term:
            chain.insert(0, link)
            link = makers.get(link.inputs[0]) if uses[link.inputs[0]] == 1 else None
        for first in range(len(chain) - 1):
            with e.like(op):
                if y := _permuted(e, chain[first:]) or _joined(e, chain[first:]):
                    return [y]
        return None

    rewrite(graph, rule)
    prune(graph)


def _joined(e: Emitter, chain: list[Reshard]) -> Tensor | None:
    """Gathers, or sums, as one over the product of their groups."""
    x, groups = chain[0].inputs[0], chain[0].groups
    kinds = {(bool(op.gathered), op.reduced) for op in chain}
    if len(kinds) > 1 or any(op.scattered for op in chain):
        return None
    for op in chain[1:]:
        groups = _product(groups, op.groups)
    if chain[0].reduced:
        return e.op("all_reduce", x, groups=groups, op=chain[0].reduced)
    counts = tuple(len(op.groups[0]) for op in chain)
    y = e.reshape(e.op("all_gather", x, groups=groups), counts + x.shape)
    for n, op in enumerate(chain, 1):
        assert op.gathered
        split = Split(op.gathered[0] + len(counts[n:]), op.gathered[1])
        y = pieces.unstacked(e, y, split, counts[n:] + op.output.shape)
    return y


def _product(outer: Groups, inner: Groups) -> Groups:
    peers = {device: group for group in inner for device in group}
    return tuple(sorted({tuple(n for device in group for n in peers[device]) for group in outer}))


def _permuted(e: Emitter, chain: list[Reshard]) -> Tensor | None:
    """Where each device ends up with just what some device began with."""
    x = chain[0].inputs[0]
    if chain[-1].output.shape != x.shape or any(op.reduced for op in chain):
        return None
    # Small stand-ins with numbered elements go through the chain. Copies are numbered alike.
    owners = np.arange(sum(map(len, chain[0].groups)))
    for op in {op.groups: op for op in reversed(chain)}.values():
        for group in () if op.gathered else op.groups:
            owners[list(group)] = owners[group[0]]
    cuts = [(cut, len(op.groups[0])) for op in chain for cut in (op.gathered, op.scattered) if cut]
    shape = [
        math.gcd(length, math.prod(cut[1] * count for cut, count in cuts if cut[0] == axis))
        for axis, length in enumerate(x.shape)
    ]
    size = math.prod(shape)
    held = before = [np.arange(size).reshape(shape) + size * owner for owner in owners]
    for op in chain:
        held = _simulated(op, held)
    free, pairs = list(range(len(held))), []
    for device in sorted(free, key=lambda n: not np.array_equal(held[n], before[n])):
        sources = [n for n in free if np.array_equal(held[device], before[n])]
        if not sources:
            return None
        pairs.append((device if device in sources else sources[0], device))
        free.remove(pairs[-1][0])
    return e.op("permute", x, pairs=tuple(pairs))


def _simulated(op: Reshard, held: list[np.ndarray]) -> list[np.ndarray]:
    def runs(x: np.ndarray, cut: Cutting) -> np.ndarray:
        return x.reshape(*x.shape[: cut[0]], cut[1], -1, *x.shape[cut[0] + 1 :])

    after = list(held)
    for group in op.groups:
        for rank, device in enumerate(group):
            x = held[device]
            if cut := op.gathered:
                joined = np.concatenate([runs(held[n], cut) for n in group], cut[0] + 1)
                x = joined.reshape(with_entry(x.shape, cut[0], -1))
            if cut := op.scattered:
                own = np.split(runs(x, cut), len(group), cut[0] + 1)[rank]
                x = own.reshape(with_entry(x.shape, cut[0], -1))
            after[device] = x
    return after
