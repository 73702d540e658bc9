"""Computes once what a graph computes twice."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ipusim.ir.dependencies import constrained
from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

_SMALL = 64  # constants of up to this many elements are compared by value


@dataclass(frozen=True)
class MergeDuplicates(Pass):
    follows = ("Autodiff",)

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            merge_duplicates(graph)


def merge_duplicates(graph: Graph) -> None:
    constants: dict[Hashable, Tensor] = {}
    seen: dict[Hashable, dict[str | None, Op]] = {}  # and by their marks for recomputation
    ordered = constrained(graph)
    # Each stretch of recomputation makes its own values, so that it can free them again.
    runs = itertools.groupby(graph.ops, lambda op: op.settings.recomputed)
    stretch = {op: number for number, (again, ops) in enumerate(runs) if again for op in ops}

    def shared(tensor: Tensor) -> Tensor:
        if tensor.data is None or not tensor.is_constant or tensor.name:
            return tensor
        value = tensor.data.tobytes() if tensor.size <= _SMALL else id(tensor.data)
        return constants.setdefault((tensor.shape, tensor.dtype, value), tensor)

    def merge(_: Emitter, op: Op) -> list[Tensor] | None:
        op.inputs = list(map(shared, op.inputs))
        if op.after or op in ordered or op.resources:
            return None
        equals = seen.setdefault((signature(op), tuple(op.inputs), _place(op), stretch.get(op)), {})
        if equals and op.settings.section is not Section.FORWARD:
            return equals.get("checkpoint", next(iter(equals.values()))).outputs
        first = equals.setdefault(op.settings.recompute, op)
        return None if first is op else first.outputs

    rewrite(graph, merge)


def signature(op: Op) -> tuple[str, Any]:
    """What an op computes, apart from its operands."""
    # The type is there because NumPy holds float64 equal to None.
    attrs = op.attrs and [(key, type(value), value) for key, value in sorted(op.attrs.items())]
    return op.kind, tuple(attrs)


def content(graph: Graph) -> Hashable:
    """What a graph computes, wherever it runs and whatever its tensors are called."""
    numbers = {x: number for number, x in enumerate(graph.tensors())}

    def key(x: Tensor) -> Hashable:
        if x in numbers:
            return numbers[x]
        return (x.spec, x.data.tobytes()) if x.data is not None and x.size <= _SMALL else x

    ops = tuple((signature(op), *map(key, op.inputs)) for op in graph.ops)
    return tuple(x.spec for x in graph.inputs), ops, tuple(map(key, graph.outputs))


def _place(op: Op) -> Hashable:
    """The settings that two ops must share for one to stand in for the other."""
    s = op.settings
    once_a_step = s.section is Section.UPDATE
    return s.ipu, s.stage, s.phase, s.tile_set, s.partials, once_a_step
