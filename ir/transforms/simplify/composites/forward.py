"""Finds activations, softmaxes, norms and losses, by probing what is computed from each tensor."""

import heapq
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ipusim.ir.dependencies import constrained
from ipusim.ir.graph import Op, Section, Tensor, Trait, is_float
from ipusim.ir.ops.composites import NORMS
from ipusim.ir.ops.compute import Reduction
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.ops.movement import Broadcast, Iota, Reshape
from ipusim.ir.transforms.simplify.composites import probes
from ipusim.ir.transforms.simplify.composites.dropout import dropouts
from ipusim.ir.transforms.simplify.composites.functions import DEVIATION, name_of
from ipusim.ir.transforms.simplify.composites.probes import Operand, Other, Probe, Prober
from ipusim.ir.transforms.simplify.composites.regions import Region, Survey, is_backward

_MOST_OPS = 80  # that are followed from one tensor, with all that JAX keeps for a gradient
# What may come before an op and still be part of it: taking off a mean or a maximum, and casts.
_PREPARING = ("reduce", "add", "sub", "mul", "div", "max", "cast", "select", "is_finite")


class _Match(NamedTuple):
    name: str
    source: Tensor
    result: Tensor
    followed: Collection[Op]
    probe: Probe


class Finder:
    def __init__(self, named_only: bool = False) -> None:
        self._named_only, self._prober = named_only, Prober()
        self._names: dict[Probe, str | None] = {}

    def regions(self, survey: Survey, is_final: bool) -> list[Region]:
        """The library ops of a graph, the last first.

        Until `is_final`, the backward pass may read what lies inside one.
        """
        graph = survey.graph
        pinned = constrained(graph)
        wanted = {x for op in graph.ops if isinstance(op, Gradient) for x in op.wrt}

        def stands_alone(region: Region) -> bool:
            inside = (y for op in region.ops[:-1] for y in op.outputs)
            is_free = pinned.isdisjoint(region.ops) and wanted.isdisjoint(inside)
            return is_free and self._is_one_op(survey, region) and _pays(survey, region, is_final)

        found = list(filter(stands_alone, dropouts(survey)))
        taken = {op for region in found for op in region.ops}
        usable = {op for op in graph.ops if _is_usable(op) and op not in taken}
        by_result: dict[Tensor, list[_Match]] = {}
        for source in graph.tensors():
            for match in self._matches(survey, source, usable, is_final):
                by_result.setdefault(match.result, []).append(match)
        # What JAX keeps for a gradient may look like an op, as a softplus keeps a sigmoid.
        read = (y for y in by_result if survey.readers(y) and y not in survey.results)
        kept = {y for y in read if all(map(_takes_a_factor, survey.readers(y)))}
        for y in sorted(
            by_result, key=lambda y: (y in kept, -survey.position[survey.producers[y]])
        ):
            if survey.producers[y] not in taken:
                region = _widest(survey, by_result[y])
                own = [each for each in region.ops if survey.varying(region) >= {*each.outputs}]
                if taken.isdisjoint(own) and stands_alone(region):
                    found.append(region)
                    taken.update(own, () if is_final else residuals(survey, region))
        return sorted(found, key=lambda region: -survey.position[region.ops[-1]])

    def _is_one_op(self, survey: Survey, region: Region) -> bool:
        varying = survey.varying(region)
        own = [op for op in region.ops if op.outputs[0] in varying]
        places = {
            (s.ipu, s.stage, s.phase, s.tile_set, s.section) for s in (op.settings for op in own)
        }
        nodes = {op.origin.node for op in own}
        return len(places) == 1 and (not self._named_only or (len(nodes) == 1 and all(nodes)))

    def _matches(
        self, survey: Survey, source: Tensor, usable: Collection[Op], is_final: bool
    ) -> list[_Match]:
        if source.size < 2 or not is_float(source.dtype) or survey.is_fixed(source):
            return []
        followed: set[Op] = set()
        found = []
        for op, probe in self._follow(survey, source, usable):
            followed.add(op)
            if probe not in self._names:
                self._names[probe] = name_of(probe)
            name = self._names[probe]
            if name == DEVIATION and (is_final or not op.settings.recomputed):
                continue
            if name and not op.has(Trait.VIEW) and is_float(op.output.dtype):
                found.append(_Match(name, source, op.output, followed, probe))
        # A cast that follows is part of the op only if it returns to the operand's type.
        same_type = {match.name for match in found if match.result.dtype == source.dtype}
        return [m for m in found if m.result.dtype == source.dtype or m.name not in same_type]

    def _follow(
        self, survey: Survey, source: Tensor, usable: Collection[Op]
    ) -> Iterator[tuple[Op, Probe]]:
        known = {source: probes.SOURCE}
        pending = sorted(survey.position[op] for op in survey.readers(source) if op in usable)
        last = -1
        while pending and len(known) < _MOST_OPS:
            if (index := heapq.heappop(pending)) == last:
                continue
            op, last = survey.graph.ops[index], index
            operands = [known.get(x) or _operand(survey, x, source, known) for x in op.inputs]
            if any(each is None for each in operands):
                continue
            if probe := self._prober.apply(op, operands, source.size):  # type: ignore[arg-type]
                known[op.output] = probe
                yield op, probe
                for reader in survey.readers(op.output):
                    if reader in usable:
                        heapq.heappush(pending, survey.position[reader])


def _takes_a_factor(op: Op) -> bool:
    """As an activation's gradient does. That of the next layer's weights reads a real result."""
    return is_backward(op) and op.has(Trait.ELEMENTWISE)


def _is_usable(op: Op) -> bool:
    is_forward = op.settings.section is not Section.UPDATE and not is_backward(op)
    return is_forward and probes.can_probe(op)


def _operand(
    survey: Survey, x: Tensor, source: Tensor, known: dict[Tensor, Probe]
) -> Operand | None:
    """What an operand that does not come from `source` could be to a library op."""
    if survey.is_fixed(x):
        return _filling(survey, x)
    size = survey.base(x).size
    if x.dtype.kind == "b":
        return Other.LABELS if _encoding(survey, x) else Other.MASK
    if size == 1:
        return Other.SCALAR
    is_one_row = any(probe.rows == ((source.size, True),) for probe in known.values())
    is_small = size < source.size or (is_one_row and not _encoding(survey, x))
    return Other.SCALE if is_small else Other.LABELS


def _filling(survey: Survey, x: Tensor) -> float | None:
    if x.is_constant:
        return probes.literal(x)
    op = survey.producers[x]
    operands = [_filling(survey, each) for each in op.inputs]
    return None if None in operands else probes.fold(op, operands)  # type: ignore[arg-type]


def _encoding(survey: Survey, x: Tensor) -> list[Op]:
    """The ops that make a one-hot tensor of labels, if `x` is one."""
    ops = survey.ancestry(
        [x], lambda op: op.kind in ("cast", "eq", "iota") or isinstance(op, Broadcast | Reshape)
    )
    kinds = {op.kind for op in ops}
    counts = any(isinstance(op, Iota) or op.inputs[0].is_constant for op in ops)
    return ops if "eq" in kinds and counts else []


def _widest(survey: Survey, matches: list[_Match]) -> Region:
    """Of the tensors that a result is a library op of, the nearest; but a layer norm's operand
    rather than what it has centred, and a half rather than its cast."""
    chosen = _region(survey, matches[-1])
    for match in reversed(matches[:-1]):
        wider = _region(survey, match)
        added = [op for op in {*wider.ops} - {*chosen.ops} - survey.fixed if not op.has(Trait.VIEW)]
        kinds = {op.kind for op in added}
        is_cast = kinds == {"cast"} and match.source.dtype == match.result.dtype
        if is_cast or ("reduce" in kinds and kinds.issubset(_PREPARING)):
            chosen = wider
    return chosen


def _region(survey: Survey, match: _Match) -> Region:
    own = set(survey.ancestry([match.result], match.followed.__contains__))
    for x in {x for op in own for x in op.inputs} - {match.source}:
        if survey.producers.get(x) not in own:
            own.update(_encoding(survey, x) if Other.LABELS in match.probe.others else ())
            own.update(survey.ancestry([x], lambda op: isinstance(op, Broadcast | Reshape)))
    ops = sorted(own, key=survey.position.__getitem__)
    name = NORMS[0] if match.name == DEVIATION else match.name
    if name == "layer_norm" and len(rows := match.probe.rows) > 1:
        shapes = {op.inputs[0].shape for op in ops if isinstance(op, Reduction)}
        is_grouped = len(rows) > 2 or shapes != {match.source.shape}
        name = "batch_norm" if rows[0][1] else "group_norm" if is_grouped else name
    return Region(name, match.source, ops)


def residuals(survey: Survey, region: Region) -> list[Op]:
    """The forward ops that JAX has added beside a region's, for the sake of its gradient."""
    lines = {line_of(op) for op in region.ops}
    members = set(region.ops)
    known = {x for op in region.ops for x in (*op.inputs, *op.outputs) if not survey.is_fixed(x)}
    pending = [op for x in known for op in survey.readers(x)]
    found: set[Op] = set()
    while pending:
        op = pending.pop()
        is_new = op not in found and op not in members and line_of(op) in lines
        if is_new and _is_usable(op) and all(x in known or survey.is_fixed(x) for x in op.inputs):
            found.add(op)
            known.add(op.output)
            pending += survey.readers(op.output)
    ordered = sorted(found, key=survey.position.__getitem__)
    # What is made of the result alone is the next op's, unless the gradient starts there.
    alone = set() if region.name in ("tanh", "sigmoid") else {region.result}
    for op in ordered:
        if all(x in alone or survey.is_fixed(x) for x in op.inputs):
            alone.add(op.output)
    for op in reversed(ordered):
        readers = survey.readers(op.output)
        is_foreign = op.output in alone and found.isdisjoint(readers)
        if is_foreign or not all(is_backward(each) or each in found for each in readers):
            found.remove(op)
    return survey.ancestry([op.output for op in found], found.__contains__)


def line_of(op: Op) -> tuple[str, int]:
    """JAX gives each op of a gradient the line of the op that it comes from."""
    return op.origin.file, op.origin.line


def _pays(survey: Survey, region: Region, is_final: bool) -> bool:
    """False if most of a region would still have to run, for others that read its insides."""
    members = {*region.ops, *(() if is_final else residuals(survey, region))}

    def is_needed(y: Tensor) -> bool:
        readers = (op for op in survey.readers(y) if op not in members)
        if is_final:
            return y in survey.results or any(readers)
        return not all(map(is_backward, readers))

    large = [op for op in region.ops if op.outputs[0].size >= region.source.size]
    work = {op for op in large if not op.has(Trait.VIEW) and op not in survey.fixed}
    needed = [y for op in large for y in op.outputs if y is not region.result and is_needed(y)]
    if region.name == "dropout" and not is_final:
        return True
    return 2 * len(work.intersection(survey.ancestry(needed, members.__contains__))) <= len(work)
