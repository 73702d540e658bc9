"""Turns a scatter-reduce's broadcast index back into the vector that it came from.

With one index a row, whole rows move at once. XLA does not find that form by itself, and an IPU
would store and exchange an index for every element.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, Trait, constant
from ipusim.ir.ops.control import Control
from ipusim.ir.ops.lookups import ScatterReduce
from ipusim.ir.ops.movement import Broadcast, Identity, Iota, Reshape, Reverse, Slice, Transpose
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

# For each integer tensor, the axes along which all its entries are equal.
_Uniform = dict[Tensor, frozenset[int]]


@dataclass(frozen=True)
class VectoriseIndices(Pass):
    precedes = ("Autodiff",)  # so that the gradient gathers whole rows too

    def run(self, program: Program) -> None:
        graphs = program.graphs()
        if not any(isinstance(op, ScatterReduce) for op in program.ops()):
            return
        uniform: _Uniform = {}
        for graph in reversed(graphs):  # callers first, since they know about the arguments
            _find_uniform_axes(graph, uniform)
            _shrink_indices(graph, uniform)


def _shrink_indices(graph: Graph, uniform: _Uniform) -> None:
    producers = graph.producers()

    def shrink(emitter: Emitter, op: Op) -> None:
        if not isinstance(op, ScatterReduce):
            return
        index = op.inputs[1]
        axes = _axes_of(index, uniform) - {op.axis}
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(index.shape))
        if shape != index.shape:
            op.inputs[1] = _corner(emitter, index, shape, producers)

    rewrite(graph, shrink)


def _corner(
    emitter: Emitter, index: Tensor, shape: tuple[int, ...], producers: Mapping[Tensor, Op]
) -> Tensor:
    """The leading `shape` of `index`, taken from before its broadcast where that is at hand."""
    if index.is_constant and index.data is not None:
        return constant(index.data[tuple(slice(n) for n in shape)].copy())
    producer = producers.get(index)
    if isinstance(producer, Broadcast):
        source, axes = producer.inputs[0], producer.axes
        if all(n in (1, shape[axis]) for n, axis in zip(source.shape, axes, strict=True)):
            if source.shape == shape and axes == tuple(range(len(shape))):
                return source
            return emitter.op("broadcast", source, shape=shape, axes=axes)
    rank = len(shape)
    return emitter.op("slice", index, starts=(0,) * rank, stops=shape, steps=(1,) * rank)


def _find_uniform_axes(graph: Graph, uniform: _Uniform) -> None:
    for tensor in graph.inputs:
        uniform.setdefault(tensor, frozenset())
    before_reshapes: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        if isinstance(op, Control):
            for subgraph in op.subgraphs:
                _pass_arguments(op, subgraph, uniform)
        if len(op.outputs) != 1 or op.output.dtype.kind not in "biu" or not op.output.size:
            continue
        if isinstance(op, Reshape):  # a flat shape on the way would hide the axes
            source = before_reshapes[op.output] = before_reshapes.get(op.inputs[0], op.inputs[0])
            known = _axes_of(source, uniform)
            uniform[op.output] = _reshaped_axes(source.shape, known, op.output.shape)
        else:
            uniform[op.output] = _result_axes(op, uniform)


def _pass_arguments(op: Control, callee: Graph, uniform: _Uniform) -> None:
    """An input is uniform where every caller's argument is. What a loop changes is unknown."""
    captured = set(op.parts(callee.inputs).captured)
    for parameter, argument in zip(callee.inputs, op.arguments, strict=True):
        axes = _axes_of(argument, uniform) if parameter in captured else frozenset()
        uniform[parameter] = uniform.get(parameter, axes) & axes


def _result_axes(op: Op, uniform: _Uniform) -> frozenset[int]:
    result = op.output
    every = frozenset(range(result.rank))
    if isinstance(op, Iota):
        return every - {op.axis}
    if op.has(Trait.ELEMENTWISE):
        return every.intersection(*(_axes_of(x, uniform) for x in op.inputs if x.rank))
    if not op.has(Trait.VIEW):
        return frozenset()
    source = op.inputs[0]
    known = _axes_of(source, uniform)
    if isinstance(op, Broadcast):
        return every - {to for axis, to in enumerate(op.axes) if axis not in known}
    if isinstance(op, Transpose):
        return frozenset(to for to, axis in enumerate(op.permutation) if axis in known)
    return known if isinstance(op, Identity | Slice | Reverse) else frozenset()


def _reshaped_axes(
    old: tuple[int, ...], known: frozenset[int], new: tuple[int, ...]
) -> frozenset[int]:
    """An axis stays uniform if its strides lie evenly within a run of uniform axes."""
    runs: list[tuple[int, int]] = []
    for axis, (low, high) in _stride_ranges(old):
        if axis in known:
            joins = runs and runs[-1][1] == low
            runs.append((runs.pop()[0] if joins else low, high))
    return frozenset(
        axis
        for axis, (low, high) in _stride_ranges(new)
        if any(low % start == 0 and stop % high == 0 for start, stop in runs)
    )


def _stride_ranges(shape: tuple[int, ...]) -> list[tuple[int, tuple[int, int]]]:
    """From the last axis to the first: its stride, and that of the axis before it."""
    ranges, stride = [], 1
    for axis in reversed(range(len(shape))):
        ranges.append((axis, (stride, stride * shape[axis])))
        stride *= shape[axis]
    return ranges


def _axes_of(tensor: Tensor, uniform: _Uniform) -> frozenset[int]:
    data = tensor.data if tensor.is_constant else None
    if tensor not in uniform and data is not None and data.size and data.dtype.kind in "biu":
        uniform[tensor] = frozenset(
            axis for axis in range(data.ndim) if np.all(data == data.take([0], axis))
        )
    single = {axis for axis, n in enumerate(tensor.shape) if n == 1}
    return uniform.get(tensor, frozenset()) | single
