"""Narrows 64-bit types to 32 bits, which is all that an IPU has.

What the host holds (inputs, variables and buffers) keeps its type and is cast on the way.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Op, Spec, Tensor
from ipusim.ir.ops.control import Call
from ipusim.ir.ops.exchange import Transfer
from ipusim.ir.ops.lookups import Gather
from ipusim.ir.ops.opaque import Opaque
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

_Types = Mapping[np.dtype, np.dtype]
_NARROWER: _Types = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("f8", "f4"), ("i8", "i4"), ("u8", "u4"), ("c16", "c8")]
}
_BIT_LEVEL = ("bitcast_convert_type", "random_bits")


@dataclass(frozen=True)
class Narrow(Pass):
    precedes = ("PlaceOps", "Autodiff")

    def run(self, program: Program) -> None:
        types = _narrowable_types(program)
        if not any(t.dtype in types for op in program.ops() for t in (*op.inputs, *op.outputs)):
            return
        constants: dict[Tensor, Tensor] = {}
        for graph in program.graphs():
            _narrow_graph(graph, types, constants, graph is program.main)


def _narrowable_types(program: Program) -> _Types:
    """Integers that hold bit patterns, as on the way to a random float64, must stay whole."""
    types = dict(_NARROWER)
    for op in program.ops():
        if isinstance(op, Opaque) and op.primitive in _BIT_LEVEL:
            for tensor in (*op.inputs, *op.outputs):
                if tensor.dtype.kind in "iu" and types.pop(tensor.dtype, None) is not None:
                    program.note(
                        f"{tensor.dtype} was not narrowed, because {op} uses all its bits."
                    )
    return types


def _narrow_graph(
    graph: Graph, types: _Types, constants: dict[Tensor, Tensor], is_main: bool
) -> None:
    def narrow(dtype: np.dtype) -> np.dtype:
        return types.get(dtype, dtype)

    casts: dict[Tensor, Tensor] = {}

    def operand(emitter: Emitter, x: Tensor, reader: object) -> Tensor:
        if x.dtype not in types:
            return x
        if x.is_constant:
            if x not in constants:
                constants[x] = _narrowed_constant(x, types[x.dtype], reader)
            return constants[x]
        if x not in casts:
            casts[x] = emitter.cast(x, types[x.dtype])
        return casts[x]

    def retype(emitter: Emitter, op: Op) -> None:
        if isinstance(op, Transfer):
            if op.is_store:
                op.inputs[-1] = emitter.cast(op.inputs[-1], op.buffer.dtype)
            return
        _narrow_attributes(op, original_types[op], narrow)
        op.inputs = [operand(emitter, tensor, op) for tensor in op.inputs]
        for tensor in op.outputs:
            tensor.dtype = narrow(tensor.dtype)

    original_types = {op: tuple(tensor.dtype for tensor in op.inputs) for op in graph.ops}
    if not is_main:
        for tensor in graph.inputs:
            tensor.dtype = narrow(tensor.dtype)
    rewrite(graph, retype)
    emitter = Emitter(graph)
    graph.outputs = [operand(emitter, tensor, "an output") for tensor in graph.outputs]
    graph.updates = {v: emitter.cast(new, v.dtype) for v, new in graph.updates.items()}


def _narrow_attributes(
    op: Op, operand_types: tuple[np.dtype, ...], narrow: Callable[[np.dtype], np.dtype]
) -> None:
    attrs = op.attrs
    result_types = tuple(narrow(tensor.dtype) for tensor in op.outputs)
    if all(narrow(dtype) == dtype for dtype in (*operand_types, *(t.dtype for t in op.outputs))):
        return
    if attrs.get("dtype") is not None:
        attrs["dtype"] = narrow(np.dtype(attrs["dtype"]))
    if isinstance(op, Gather) and op.fill_value is not None and result_types[0].kind in "iu":
        limits = np.iinfo(result_types[0])
        op.fill_value = min(max(int(op.fill_value), limits.min), limits.max)
    if isinstance(op, Opaque):
        op.results = tuple(Spec(x.shape, narrow(x.dtype)) for x in op.results)
        op.function = _BetweenCasts(op.function, operand_types, result_types)
    if isinstance(op, Call) and op.derivative:
        op.derivative = _BetweenCasts(op.derivative, operand_types, result_types)


@dataclass(frozen=True)
class _BetweenCasts:
    """A function that was traced for 64-bit types, with narrow operands and results."""

    function: Callable[..., Sequence[Any]]
    operand_types: tuple[np.dtype, ...]
    result_types: tuple[np.dtype, ...]

    def __call__(self, *operands: Any) -> list[Any]:
        return _cast_all(self.function(*_cast_all(operands, self.operand_types)), self.result_types)


def _cast_all(values: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[Any]:
    pairs = zip(values, dtypes, strict=True)
    return [x.astype(dtype) if dtype.kind in "iufc" else x for x, dtype in pairs]


def _narrowed_constant(x: Tensor, dtype: np.dtype, reader: object) -> Tensor:
    data = np.asarray(x.data)
    if dtype.kind in "iu":
        # The extremes of a type stand for "no limit", as in a slice's end or a maximum's start.
        wide, narrow = np.iinfo(data.dtype), np.iinfo(dtype)
        clipped = np.asarray(data.clip(narrow.min, narrow.max))
        lost = data[(clipped != data) & (data != wide.min) & (data != wide.max)]
        if lost.size:
            raise Error(
                f"The constant {lost[0]}, read by {reader}, does not fit in {dtype}, and an IPU "
                'has no 64-bit types. Use smaller values, or numerics="host".'
            )
        data = clipped
    with np.errstate(over="ignore"):
        return dataclasses.replace(x, dtype=dtype, data=data.astype(dtype))
