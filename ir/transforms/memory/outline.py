"""Turns repeated runs of ops into calls of one subgraph, whose code the tiles then hold once.

The order stays as it is. Ops become numbers, equal where the ops are, and
repeats are found among windows of those numbers by prefix doubling, in O(n log n) array steps.
"""

import dataclasses
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import extract, redirect
from ipusim.ir.graph import Graph, Op, Origin, Tensor, Trait
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.composites.regions import share_bodies
from ipusim.ir.transforms.simplify.merge_duplicates import signature
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.views import is_view

# Rough sizes of an op's code, in units of an elementwise op's.
_CODE = {Trait.VIEW: 0, Trait.ELEMENTWISE: 1, Trait.MOVEMENT: 1, Trait.COMPUTE: 2, Trait.PRODUCT: 8}
_LEAST_CODE = 24  # less than this reads better in line, and saves little
_WINDOWS = (2, 8, 32, 128)

Run = Sequence[Op]


@dataclass(frozen=True)
class Outline(Pass):
    follows = ("Schedule", "MergeExchanges")

    def run(self, program: Program) -> None:
        share_bodies(program.graphs())
        for graph in program.graphs():
            if groups := list(_repeats(graph.ops)):
                _replace(graph, groups)


def _code(op: Op) -> int:
    return _code_of(op.traits)


@functools.cache
def _code_of(traits: frozenset[Trait]) -> int:
    return max((_CODE.get(trait, 0) for trait in traits), default=0)


def _is_literal(tensor: Tensor) -> bool:
    """Scalar constants are part of the code. Larger ones are passed to the call."""
    return not tensor.shape and tensor.is_constant


def _identity(op: Op) -> Hashable:
    if op.traits.isdisjoint(_CODE) or op.resources:
        return op  # equal to no other
    operands = [
        (x.shape, x.dtype, x.data.tobytes() if x.data is not None and _is_literal(x) else None)
        for x in op.inputs
    ]
    return signature(op), op.settings, *operands


def _wiring(run: Run) -> tuple[int, ...]:
    """Which operand is which, with tensors numbered as they appear."""
    tensors = [x for op in run for x in op.inputs + op.outputs if x.shape or not x.is_constant]
    numbers = dict(zip(dict.fromkeys(tensors), itertools.count()))
    return tuple(map(numbers.__getitem__, tensors))


def _repeats(ops: list[Op]) -> Iterator[list[Run]]:
    """Groups of equal runs that do not overlap, those that save the most code first."""
    code = np.cumsum([0, *map(_code, ops)])
    if code[-1] < 2 * _LEAST_CODE:
        return
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(_identity(op), len(numbers)) for op in ops], np.int64)
    # A call runs in one place, so no run may reach past the last op in its own.
    places = [_place(op) for op in ops]
    ends = np.flatnonzero([a != b for a, b in zip(places, [*places[1:], None], strict=False)]) + 1
    room = ends[np.searchsorted(ends, np.arange(len(ops)), "right")] - np.arange(len(ops))
    taken = np.zeros(len(ops), bool)
    queue: list[tuple[int, int, int, list[int]]] = []

    def offer(starts: list[int], length: int) -> None:
        size = int(code[starts[0] + length] - code[starts[0]])
        if len(starts) > 1 and size >= _LEAST_CODE:
            heapq.heappush(queue, (-size * (len(starts) - 1), starts[0], length, starts))

    for starts, length in _candidates(tokens, room):
        offer(starts, length)
    while queue:
        _, _, length, starts = heapq.heappop(queue)
        free = [start for start in starts if not taken[start : start + length].any()]
        groups: dict[tuple[int, ...], list[int]] = {}
        if len(free) == len(starts):
            for start in starts:
                groups.setdefault(_wiring(ops[start : start + length]), []).append(start)
        if len(groups) == 1:
            for start in starts:
                taken[start : start + length] = True
            yield [ops[start : start + length] for start in starts]
            continue
        # Try again with fewer of the runs, and with their halves.
        for group in groups.values() or [free]:
            if group:
                offer(group, length)
        half = length // 2
        if half and not all(taken[start : start + length].all() for start in starts):
            offer(starts, half)
            offer([start + half for start in starts], length - half)


def _place(op: Op) -> Hashable:
    s = op.settings
    return s.ipu, s.stage, s.phase, s.tile_set


def _candidates(tokens: np.ndarray, room: np.ndarray) -> Iterator[tuple[list[int], int]]:
    """The starts and the length of runs of equal tokens, each as long as it can be."""
    ranks, width = tokens, 1  # equal ranks start equal windows of `width` tokens
    while width <= _WINDOWS[-1] and len(ranks):
        if width in _WINDOWS:
            for starts in _first_windows(ranks, room, width):
                if len(apart := _apart(starts.tolist(), width)) > 1:
                    yield apart, _longest(np.array(apart), width, tokens, room)
        pairs = ranks[:-width] * (len(tokens) + 1) + ranks[width:]
        ranks, width = np.unique(pairs, return_inverse=True)[1], 2 * width


def _first_windows(ranks: np.ndarray, room: np.ndarray, width: int) -> list[np.ndarray]:
    """The starts of each set of equal windows, unless those one op earlier find the same runs."""
    usable = np.flatnonzero(room[: len(ranks)] >= width)
    if not len(usable):
        return []
    sizes = np.bincount(ranks[usable], minlength=len(room))
    order = usable[np.argsort(ranks[usable], kind="stable")]
    firsts = np.flatnonzero(np.diff(ranks[order], prepend=-1))
    counts, earlier = sizes[ranks[order[firsts]]], ranks[order - 1]
    agrees = (earlier == np.repeat(earlier[firsts], counts)) & (room[order - 1] > 1) & (order > 0)
    continues = np.logical_and.reduceat(agrees, firsts) & (sizes[earlier[firsts]] == counts)
    chosen = np.flatnonzero((counts > 1) & ~continues)
    return [order[firsts[n] : firsts[n] + counts[n]] for n in chosen]


def _apart(starts: list[int], width: int) -> list[int]:
    kept = starts[:1]
    for start in starts:
        if start >= kept[-1] + width:
            kept.append(start)
    return kept


def _longest(starts: np.ndarray, length: int, tokens: np.ndarray, room: np.ndarray) -> int:
    limit = int(min(np.diff(starts).min(), room[starts].min()))
    while length < limit:
        block = tokens[starts[:, None] + np.arange(length, min(2 * length, limit))]
        differs = (block != block[0]).any(axis=0)
        if differs.any():
            return length + int(differs.argmax())
        length += len(differs)
    return length


def _replace(graph: Graph, groups: list[list[Run]]) -> None:
    reads = graph.reads()
    replacements: dict[Op, Sequence[Op]] = {}
    successors: dict[Op, tuple[Op, ...]] = {}
    for runs in groups:
        views, exported = _leaving(runs, reads)
        body, kept = _body(runs, exported)
        for run in runs:
            made = [x for op in run for x in op.outputs]
            call = Op("call", _operands(run), [made[i] for i in exported], origin=_origin(run))
            origins = tuple(run[index].origin for index in kept)
            call.attrs = {**call.defaults, "body": body, "origins": origins}
            call.settings = run[0].settings
            members = set(run)
            call.after = tuple(dict.fromkeys(e for op in run for e in op.after if e not in members))
            replacements.update(dict.fromkeys(run, ()))
            successors.update(dict.fromkeys(run, (call,)))
            outside = [dataclasses.replace(run[i], after=()) for i in views]
            replacements[run[0]] = [call, *outside]
    graph.ops = [new for op in graph.ops for new in replacements.get(op, (op,))]
    for op in graph.ops:
        if op.after:
            op.after = redirect(op.after, successors)
    prune(graph)


def _leaving(runs: list[Run], reads: Counter[Tensor]) -> tuple[list[int], list[int]]:
    """The views that stay in the caller, and the results that the call returns, by position.

    A view that is read outside is made again there, so that it still takes no memory.
    """
    first = runs[0]
    made = [x for op in first for x in op.outputs]
    inside = Counter(x for op in first for x in op.inputs)
    leaving = {
        x
        for run in runs
        for x, twin in zip(made, (y for op in run for y in op.outputs), strict=True)
        if reads[twin] > inside[x]
    }
    views = []
    for index, op in reversed(list(enumerate(first))):
        if is_view(op) and op.output in leaving:
            leaving.remove(op.output)
            leaving.add(op.inputs[0])
            views.append(index)
    return views[::-1], [index for index, x in enumerate(made) if x in leaving]


def _operands(run: Run) -> list[Tensor]:
    made = {x for op in run for x in op.outputs}
    read = dict.fromkeys(x for op in run for x in op.inputs)
    return [x for x in read if x not in made and not _is_literal(x)]


def _body(runs: list[Run], exported: list[int]) -> tuple[Graph, list[int]]:
    """The subgraph, and the position in a run of each of its ops."""
    made = [x for op in runs[0] for x in op.outputs]
    body = extract("outlined", runs[0], _operands(runs[0]), [made[i] for i in exported])
    for tensor in body.tensors():
        tensor.name, tensor.purpose = "", None  # these belong to one of the runs only
    for op, twins in zip(body.ops, zip(*runs, strict=True), strict=True):
        others = len({twin.origin.node for twin in twins}) - 1
        node = f"{op.origin.node} or one of {others} like it" if others else op.origin.node
        op.origin = dataclasses.replace(op.origin, module=_common_module(twins), node=node)
    positions = {op: index for index, op in enumerate(body.ops)}
    prune(body)
    return body, [positions[op] for op in body.ops]


def _origin(run: Run) -> Origin:
    return dataclasses.replace(max(run, key=_code).origin, module=_common_module(run))


def _common_module(ops: Run) -> str:
    levels = zip(*(path.split("/") for path in {op.origin.module for op in ops}), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return "/".join(names[0] for names in shared)
