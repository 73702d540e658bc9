"""Overlaps host transfers with compute, by giving them cells of their own on the IO tiles."""

import dataclasses
from collections import Counter
from collections.abc import Collection

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Tensor, constant
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.ops.exchange import HostLoad, HostStore, TileCopy, Transfer
from ipusim.ir.transforms.distribute.pipelining.schedule import Cell, Unit


def movable_transfers(body: Graph, streams: Collection[str]) -> set[Op]:
    """The transfers of these streams that run exactly once a trip."""
    uses = Counter(buffer for op in body.ops for buffer in op.resources)
    transfers = {op: op.buffer for op in body.ops if isinstance(op, HostLoad | HostStore)}
    return {op for op, buffer in transfers.items() if buffer.name in streams and uses[buffer] == 1}


def separate_transfers(body: Graph, cells: dict[Op, Cell], transfers: Collection[Op]) -> None:
    """Load a tick before the data is needed, and store a tick after."""
    touched = {x for op in transfers for x in (*op.inputs, *op.outputs)}
    originals, body.ops = body.ops, []
    e = Emitter(body)
    for op in originals:
        # The schedule makes its own copies between the tile sets.
        if isinstance(op, TileCopy) and len(op.inputs) == 1 and touched & {*op.inputs, op.output}:
            op.kind, op.attrs = "identity", {}
            op.settings = dataclasses.replace(op.settings, tile_set="compute")
        if not isinstance(op, Transfer) or op not in transfers:
            body.ops.append(op)
            continue
        # An identity takes the transfer's old place, so that one cell meets the IO tiles.
        e.settings = dataclasses.replace(op.settings, tile_set="compute")
        e.origin, cell, is_load = op.origin, cells[op], not op.is_store
        if is_load:
            outputs, op.outputs = op.outputs, [Tensor(*op.output.spec)]
            body.ops.append(op)
            stand_in = e.emit("identity", op.outputs)
            stand_in.outputs = outputs
        else:
            stand_in = e.emit("identity", op.inputs)
            op.inputs = [stand_in.output]
            body.ops.append(op)
        op.settings = dataclasses.replace(op.settings, tile_set="io")
        op.overlapped = True
        op.after, stand_in.after = (), op.after
        cells[stand_in] = cell
        cells[op] = Cell(cell.time + (-1 if is_load else 1), Unit(op.settings.ipu, "io"))


def prefetch_across_trips(e: Emitter, loop: Loop, streams: Collection[str]) -> list[Tensor] | None:
    """Move the first loads of a loop's trip into the trip before, behind that one's last loads.

    The last trip has nothing to load for, so it follows the loop.
    """
    body, count = loop.body, loop.trips
    first_users: dict[object, Op] = {}
    for op in body.ops:
        for buffer in op.resources:
            first_users.setdefault(buffer, op)
    loads = [op for op in first_users.values() if isinstance(op, HostLoad) and op.overlapped]
    loads = [op for op in loads if op.buffer.name in streams]
    if not loads:
        return None
    rest = [op for op in body.ops if op not in loads]
    for op in loads:  # each is to start as soon as its stream is free
        op.settings = dataclasses.replace(op.settings, priority=op.settings.priority + 1)

    def load(emitter: Emitter) -> list[Tensor]:
        return [op.output for op in emitter.copy_ops(loads, {})]

    def trip(emitter: Emitter, arguments: list[Tensor], loaded: list[Tensor]) -> list[Tensor]:
        mapping = dict(zip(body.inputs, arguments, strict=True))
        mapping.update(zip((op.output for op in loads), loaded, strict=True))
        emitter.copy_ops(rest, mapping)
        return [mapping.get(x, x) for x in body.outputs]

    arguments = [x.twin() for x in body.inputs]
    loaded = [Tensor(*op.output.spec) for op in loads]
    own = loop.parts(arguments)
    inner = Emitter(Graph(body.name, [*own.carried, *loaded, *own.scanned, *own.captured]))
    inner.graph.outputs = [*trip(inner, arguments, loaded), *load(inner)]

    first, stacks, whole = loop.operands
    rows = [e.slice_axis(x, 0, 0, count - 1) for x in stacks]
    operands = Parts([*first, *load(e)], rows, whole)
    shorter = e.loop(inner.graph, operands, **loop.attrs | {"count": count - 1})
    state, last_loaded = loop.result_parts(shorter.outputs)
    indices = [constant(count - 1, x.dtype) for x in rows]
    return trip(e, [*state, *indices, *whole], last_loaded)
