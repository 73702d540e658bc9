"""Variables in streaming memory: each becomes a remote buffer of the same name."""

from collections.abc import Collection

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Section, Tensor
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.exchange import RemoteLoad
from ipusim.ir.transforms.distribute.placement.places import after_the_loss
from ipusim.ir.transforms.distribute.repeat import repeat_for_readers, take_settings
from ipusim.ir.transforms.memory.streaming.buffers import (
    buffer_for,
    load_for_readers,
    store,
    turn_of,
)
from ipusim.ir.views import is_view


def offload_variables(graph: Graph, variables: Collection[Tensor]) -> None:
    """Load each variable once in each pass that reads it, and store its next value."""
    buffers = {x: buffer_for(x, x.name) for x in variables}
    e = Emitter(graph)
    _read_results(e, buffers.keys())
    _repeat_conversions(graph, variables)
    makers = graph.producers()
    news = {x: graph.updates.pop(x) for x in variables if x in graph.updates}
    load_for_readers(graph, buffers)
    graph.inputs = [x for x in graph.inputs if x not in buffers]
    ready = _ready_times(graph)
    # Stores come last, so every load sees the old value. The scheduler moves them up, and
    # finishes them in this order: weight by weight, as the gradients appear.
    for x, new in sorted(news.items(), key=lambda pair: ready.get(pair[1], -1)):
        with e.like(makers.get(new), recomputed=False):
            store(e, buffers[x], new)


def _read_results(e: Emitter, variables: Collection[Tensor]) -> None:
    """A variable that is itself a result needs an op to read it."""
    graph = e.graph
    graph.updates = {old: new for old, new in graph.updates.items() if new is not old}

    def read(x: Tensor) -> Tensor:
        return e.op("identity", x) if x in variables else x

    graph.outputs = list(map(read, graph.outputs))
    graph.updates = {old: read(new) for old, new in graph.updates.items()}


def _repeat_conversions(graph: Graph, variables: Collection[Tensor]) -> None:
    """A transposed or narrowed weight would stay on the tiles until the backward pass."""
    derived = set(variables)
    for op in graph.ops:
        if (is_view(op) or isinstance(op, Cast)) and op.inputs[0] in derived:
            derived.add(op.output)
    repeat_for_readers(
        graph, turn_of, lambda op, _: not derived.isdisjoint(op.outputs), take_settings
    )


def _ready_times(graph: Graph) -> dict[Tensor, int]:
    """For each tensor, the position of the last large result of the model that it is made from."""
    late = after_the_loss(graph)
    ready: dict[Tensor, int] = {}
    for position, op in enumerate(graph.ops):
        is_model = op not in late or op.settings.section is Section.BACKWARD
        inherited = max((ready.get(x, -1) for x in op.inputs if x.size > 1), default=-1)
        is_own = is_model and not isinstance(op, RemoteLoad)
        ready.update(dict.fromkeys(op.outputs, position if is_own else inherited))
    return ready
