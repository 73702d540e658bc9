"""Replaces regions of a graph by their shards: unrolled, or as a loop."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.ir.axes import Reduce
from ipusim.ir.dependencies import sorted_ops
from ipusim.ir.editing import Emitter, redirect
from ipusim.ir.graph import Graph, Op, Section, Settings, Spec, Tensor, constant
from ipusim.ir.ops.control import Parts
from ipusim.ir.transforms.memory.sharding import pieces
from ipusim.ir.transforms.memory.sharding.forms import Cut, Form, Method, Split, shard_spec
from ipusim.ir.transforms.memory.sharding.shard import Shard
from ipusim.ir.transforms.training.sums import FLOAT, sum_type
from ipusim.ir.views import zero_tensors

Changes = Mapping[str, Any]  # fields of `Settings`


@dataclass(frozen=True)
class Scheme:
    """How many shards there are, how they are made, and the settings that differ."""

    count: int
    method: Method
    role: str = "sharding"
    gradient_sums: np.dtype = FLOAT  # what gradients of narrow floats add up in
    each: Sequence[Changes] = ()
    before: Changes = dataclasses.field(default_factory=dict)
    after: Changes = dataclasses.field(default_factory=dict)

    def total_type(self, op: Op, dtype: np.dtype, reduce: Reduce) -> np.dtype:
        is_gradient = op.settings.section is Section.BACKWARD
        wide = sum_type(dtype, self.gradient_sums if is_gradient else FLOAT)
        return wide if reduce.op in ("add", "mean") else dtype

    def changes(self, shard: int) -> Changes:
        return self.each[shard % len(self.each)] if self.each else {}


def replace_regions(
    graph: Graph, regions: Sequence[tuple[Sequence[Op], Scheme]], cuts: Mapping[Op, Cut]
) -> list[list[Op]]:
    """Shard each region, and return the ops that stand for it. Results stay the same tensors."""
    home = {op: number for number, (ops, _) in enumerate(regions) for op in ops}
    makers = {tensor: number for op, number in home.items() for tensor in op.outputs}
    read = {t for op in graph.ops for t in op.inputs}
    wanted = {t for op in graph.ops for t in op.inputs if makers.get(t) != home.get(op)}
    wanted.update(graph.results)
    # A graph that is still being built may have no reader for a result yet.
    wanted.update(t for op in home if read.isdisjoint(op.outputs) for t in op.outputs)
    zeros = zero_tensors(graph)

    replacements = [_Region(ops, cuts, scheme, wanted, zeros).emit() for ops, scheme in regions]
    at_last_op = {ops[-1]: new for (ops, _), new in zip(regions, replacements, strict=True)}
    successors = {op: tuple(replacements[number]) for op, number in home.items()}
    graph.ops = [
        new for op in graph.ops for new in (at_last_op.get(op, ()) if op in home else [op])
    ]
    for op in graph.ops:
        if op.after:
            op.after = redirect(op.after, successors)
    graph.ops = sorted_ops(graph)
    return replacements


class _Region:
    def __init__(
        self,
        ops: Sequence[Op],
        cuts: Mapping[Op, Cut],
        scheme: Scheme,
        wanted: set[Tensor],
        zeros: set[Tensor],
    ) -> None:
        self.ops, self.cuts, self.scheme, self.zeros = ops, cuts, scheme, zeros
        self.count = scheme.count
        self.results = [
            (op, tensor, form)
            for op in ops
            for tensor, form in zip(op.outputs, cuts[op].outputs, strict=True)
            if tensor in wanted
        ]
        self.outer = Emitter(Graph("region"))

    def emit(self) -> list[Op]:
        wholes = self._loop() if self.scheme.method == "loop" else self._unrolled()
        emitted = self.outer.graph.ops
        originals = {wholes[tensor]: tensor for _, tensor, _ in self.results}
        members = set(self.ops)
        earlier = tuple(dict.fromkeys(e for op in self.ops for e in op.after if e not in members))
        for op in emitted:
            op.inputs = [originals.get(tensor, tensor) for tensor in op.inputs]
            op.outputs = [originals.get(tensor, tensor) for tensor in op.outputs]
            op.after += earlier
        return emitted

    def _unrolled(self) -> dict[Tensor, Tensor]:
        outer, is_static = self.outer, self.scheme.method == "static"
        parts: dict[Tensor, list[Tensor]] = {tensor: [] for _, tensor, _ in self.results}
        totals: dict[Tensor, Tensor] = {}
        for number in range(self.count):
            index = constant(number, pieces.INDEX.dtype)
            shard = self._unrolled_shard(number, number if is_static else index)
            # Each shard's results are put away at once, so that they do not pile up.
            for op, tensor, form in self.results:
                part = shard.value(tensor, form)
                with outer.like(op, **self.scheme.after):
                    if isinstance(form, Reduce):
                        part = outer.cast(part, self.scheme.total_type(op, part.dtype, form))
                        totals[tensor] = pieces.folded(outer, totals.get(tensor), part, form)
                    elif isinstance(form, Split) and not is_static:
                        rows = totals.get(tensor) or pieces.blank(
                            outer, tensor.spec, form, self.count
                        )
                        totals[tensor] = pieces.inserted(outer, rows, part, form, index)
                    else:
                        parts[tensor].append(part)
        wholes = {}
        for op, tensor, form in self.results:
            with outer.like(op, **self.scheme.after):
                if isinstance(form, Reduce):
                    whole = pieces.finished(outer, totals[tensor], form, tensor.spec, self.count)
                elif not isinstance(form, Split):
                    whole = parts[tensor][-1]
                elif is_static:
                    whole = pieces.concatenated(outer, parts[tensor], form, tensor.shape)
                else:
                    whole = outer.reshape(totals[tensor], tensor.shape)
            wholes[tensor] = whole
        return wholes

    def _unrolled_shard(self, number: int, index: pieces.Index) -> Shard:
        def fetch(tensor: Tensor, form: Form) -> Tensor:
            with self.outer.like(**self.scheme.before):
                return pieces.piece(self.outer, tensor, form, index, self.count)

        shard = Shard(self.outer, index, self.count, self.zeros, fetch, self.scheme.changes(number))
        shard.run(self.ops, self.cuts)
        return shard

    def _loop(self) -> dict[Tensor, Tensor]:
        outer, inner = self.outer, Emitter(Graph(self.scheme.role))
        # The loop's operands, by the body's input that each becomes.
        carried: dict[Tensor, Tensor] = {}
        sliced: dict[Tensor, Tensor] = {}
        whole: dict[Tensor, Tensor] = {}
        index = Tensor(*pieces.INDEX)

        def fetch(tensor: Tensor, form: Form) -> Tensor:
            if form is not None and not isinstance(form, Split):
                return pieces.piece(inner, shard.value(tensor, None), form, index, self.count)
            parameter = Tensor(*shard_spec(tensor.spec, form, self.count), tensor.name)
            if form is None:
                whole[parameter] = tensor
                return parameter
            parameter.name = ""
            outer.settings, outer.origin = inner.settings, inner.origin
            with outer.like(**self.scheme.before):
                sliced[parameter] = pieces.stacked(outer, tensor, form, self.count)
            return parameter

        shard = Shard(inner, index, self.count, self.zeros, fetch, self.scheme.changes(0))
        shard.run(self.ops, self.cuts)
        results = sorted(self.results, key=lambda result: isinstance(result[2], Split))
        for op, tensor, form in results:
            part = shard.value(tensor, form)
            if not isinstance(form, Split):
                with outer.like(op, **self.scheme.before):
                    if isinstance(form, Reduce):
                        dtype = self.scheme.total_type(op, tensor.dtype, form)
                        start = pieces.empty_total(outer, Spec(tensor.shape, dtype), form)
                    else:  # every trip gives the same value, and the last one is kept
                        start = outer.full(tensor.spec)
                total = Tensor(*start.spec)
                carried[total] = start
                if isinstance(form, Reduce):
                    with inner.like(op, **self.scheme.changes(0)):
                        part = pieces.folded(inner, total, inner.cast(part, total.dtype), form)
            inner.graph.outputs.append(part)
        if any(index in op.inputs for op in inner.graph.ops):
            sliced[index] = constant(np.arange(self.count), index.dtype)

        inner.graph.inputs = [*carried, *sliced, *whole]
        outer.settings, outer.origin = self._loop_settings(), self.ops[0].origin
        operands = Parts(*(list(part.values()) for part in (carried, sliced, whole)))
        loop = outer.loop(inner.graph, operands, count=self.count, role=self.scheme.role)
        wholes = {}
        for (op, tensor, form), result in zip(results, loop.outputs, strict=True):
            with outer.like(op, **self.scheme.after):
                if isinstance(form, Split):
                    result = pieces.unstacked(outer, result, form, tensor.shape)
                elif isinstance(form, Reduce):
                    result = pieces.finished(outer, result, form, tensor.spec, self.count)
            wholes[tensor] = result
        return wholes

    def _loop_settings(self) -> Settings:
        """What all the ops agree on, in the section of the latest."""
        distinct = {op.settings for op in self.ops}
        common = {
            field.name: getattr(self.ops[0].settings, field.name)
            for field in dataclasses.fields(Settings)
            if len({getattr(settings, field.name) for settings in distinct}) == 1
        }
        common["section"] = max((each.section for each in distinct), key=list(Section).index)
        return Settings(**{**common, **self.scheme.changes(0)})
