"""Accumulators and activations in streaming memory, which holds them only during a call."""

import itertools
from collections.abc import Hashable, Iterator

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Purpose, Section, Tensor
from ipusim.ir.ops.exchange import RemoteLoad
from ipusim.ir.ops.markers import Accumulate
from ipusim.ir.ports import Buffer
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.repeat import is_free, repeat_for_readers, take_settings
from ipusim.ir.transforms.memory.streaming.buffers import (
    buffer_for,
    is_worth_moving,
    load,
    store,
    turn_of,
)
from ipusim.ir.views import is_view


def offload_accumulators(graph: Graph) -> bool:
    """Each micro-batch loads, adds and stores. The update takes the sum and leaves zeros."""
    markers = [op for op in graph.ops if isinstance(op, Accumulate) and is_worth_moving(op.output)]
    buffers: dict[Op, Buffer] = {
        op: buffer_for(op.output, f"accumulator/{number}", scratch=True)
        for number, op in enumerate(markers)
    }
    makers = graph.producers()
    additions: dict[Op, list[Op]] = {}
    for marker in buffers:
        additions.setdefault(makers.get(marker.inputs[0], marker), []).append(marker)

    # A gradient is added as soon as it exists, so that only one at a time is on the tiles.
    originals, graph.ops = graph.ops, []
    e = Emitter(graph)
    for op in originals:
        if op not in buffers:
            graph.ops.append(op)
        for marker in additions.get(op, ()):
            buffer = buffers[marker]
            with e.like(op, section=Section.BACKWARD, recomputed=False):
                term = e.cast(marker.inputs[0], buffer.dtype)
                old = load(e, buffer)
                new = e.op("add", old, term)
                old.purpose = new.purpose = Purpose.ACCUMULATOR
                store(e, buffer, new)
        if op in buffers:
            graph.ops.append(op)

    def take(e: Emitter, op: Op) -> list[Tensor] | None:
        if op not in buffers:
            return None
        with e.like(section=Section.UPDATE):
            total = load(e, buffers[op])
            store(e, buffers[op], e.full(total.spec))
        return [total]

    return rewrite(graph, take)


def offload_activations(program: Program) -> bool:
    """Store what the backward pass needs of the forward pass, and load it again there."""
    names = (f"activation/{number}" for number in itertools.count())
    return sum(_offload_activations(graph, names) for graph in program.graphs()) > 0


def _offload_activations(graph: Graph, names: Iterator[str]) -> int:
    if not {Section.FORWARD, Section.BACKWARD} <= {op.settings.section for op in graph.ops}:
        return 0
    repeat_for_readers(graph, _backward_turn, lambda op, _: is_free(op), take_settings)
    buffers = {x: buffer_for(x, next(names), scratch=True) for x in _waiting(graph)}
    originals, graph.ops = graph.ops, []
    e = Emitter(graph)
    loaded: dict[tuple[Buffer, object], Tensor] = {}
    for op in originals:
        with e.like(op, recompute=None):
            if op.settings.section is Section.BACKWARD:
                for index, x in enumerate(op.inputs):
                    if x in buffers:
                        key = buffers[x], turn_of(op)
                        op.inputs[index] = loaded[key] = loaded.get(key) or load(e, buffers[x])
            graph.ops.append(op)
            for y in op.outputs:
                if y in buffers:
                    store(e, buffers[y], y)
    return len(buffers)


def _backward_turn(op: Op) -> Hashable:
    return turn_of(op) if op.settings.section is Section.BACKWARD else None


def _waiting(graph: Graph) -> list[Tensor]:
    """The forward results that sit idle, while other ops run, until a backward op reads them."""
    last_forward: dict[Tensor, int] = {}
    first_backward: dict[Tensor, int] = {}
    work = 0
    for op in graph.ops:
        if op.settings.section is Section.BACKWARD:
            for x in op.inputs:
                first_backward.setdefault(x, work)
        work += not is_view(op)
        if op.settings.section is Section.FORWARD:
            last_forward.update((x, work) for x in op.inputs if x in last_forward)
            if not isinstance(op, RemoteLoad) and not op.settings.stays_on_chip:
                last_forward.update(dict.fromkeys(op.outputs, work))
    results = set(graph.results)
    return [
        x
        for x, last in last_forward.items()
        if first_backward.get(x, 0) > last and is_worth_moving(x) and x not in results
    ]
