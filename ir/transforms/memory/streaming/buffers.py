"""Loads and stores of whole tensors in streaming memory."""

from collections.abc import Hashable, Mapping

import numpy as np

from ipusim.ir.editing import Emitter, unshared
from ipusim.ir.graph import Graph, Op, Tensor, constant
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.ports import Buffer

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
        if isinstance(op, Loop) and op.role == "batch_serialization":
            _load_inside(op, buffers)
        for x in op.inputs:
            if x in buffers and (x, turn_of(op)) not in loaded:
                with e.like(op, recompute=None):
                    loaded[x, turn_of(op)] = load(e, buffers[x])
        op.inputs = [loaded[x, turn_of(op)] if x in buffers else x for x in op.inputs]
        graph.ops.append(op)


def _load_inside(loop: Loop, buffers: Mapping[Tensor, Buffer]) -> None:
    """A loop over parts of a batch then need not hold the weights of all its layers at once."""
    if buffers.keys().isdisjoint(loop.operands.captured):
        return
    body = loop.body = unshared(loop.body)
    (carried, scanned, captured), given = loop.parameters, loop.bindings
    moved = {
        x: buffers[given[x]] for x in captured if given[x] in buffers and x not in body.outputs
    }
    load_for_readers(body, moved)
    loop.rebind(Parts(carried, scanned, [x for x in captured if x not in moved]), given)
