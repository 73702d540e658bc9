"""Loads and stores of whole tensors in streaming memory."""

from collections.abc import Hashable, Mapping

import numpy as np

from ipusim.ir.editing import Emitter, extract
from ipusim.ir.graph import Graph, Op, Tensor, constant
from ipusim.ir.program import Buffer

_ONLY_SLOT = constant(0, np.int32)


def is_worth_moving(x: Tensor) -> bool:
    return x.size > 1


def buffer_for(x: Tensor, name: str, scratch: bool = False) -> Buffer:
    return Buffer(name, x.shape, x.dtype, 1, "remote", scratch)


def load(e: Emitter, buffer: Buffer) -> Tensor:
    return e.op("remote_load", _ONLY_SLOT, buffer=buffer)


def store(e: Emitter, buffer: Buffer, x: Tensor) -> Op:
    return e.emit("remote_store", [_ONLY_SLOT, x], buffer=buffer)


def turn_of(op: Op) -> Hashable:
    """Ops with the same turn run close together, and share what is loaded."""
    s = op.settings
    return s.section, s.ipu, s.stage, s.phase


def load_for_readers(graph: Graph, buffers: Mapping[Tensor, Buffer]) -> None:
    """Have ops load these tensors when they need them."""
    originals, graph.ops = graph.ops, []
    e = Emitter(graph)
    loaded: dict[tuple[Tensor, Hashable], Tensor] = {}
    for op in originals:
        if op.attrs.get("role") == "batch_serialization":
            _load_inside(op, buffers)
        for x in op.inputs:
            if x in buffers and (x, turn_of(op)) not in loaded:
                with e.like(op, recompute=None):
                    loaded[x, turn_of(op)] = load(e, buffers[x])
        op.inputs = [loaded[x, turn_of(op)] if x in buffers else x for x in op.inputs]
        graph.ops.append(op)


def _load_inside(loop: Op, buffers: Mapping[Tensor, Buffer]) -> None:
    """A loop over parts of a batch then need not hold the weights of all its layers at once."""
    body, whole = loop.attrs["body"], loop.attrs["carried"] + loop.attrs["sliced"]
    moved = {
        i: buffers[x]
        for i, x in enumerate(loop.inputs)
        if i >= whole and x in buffers and body.inputs[i] not in body.outputs
    }
    if moved:
        body = loop.attrs["body"] = extract(body.name, body.ops, body.inputs, body.outputs)
        load_for_readers(body, {body.inputs[i]: buffer for i, buffer in moved.items()})
        body.inputs = [x for i, x in enumerate(body.inputs) if i not in moved]
        loop.inputs = [x for i, x in enumerate(loop.inputs) if i not in moved]
