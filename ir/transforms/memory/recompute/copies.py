"""Second copies of forward ops, made where the backward pass first needs them."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Purpose, Section, Tensor
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.views import is_view


class Copier:
    """Copies chosen ops of a graph on demand, once each."""

    def __init__(self, graph: Graph, chosen: Collection[Op]) -> None:
        self._positions = {op: index for index, op in enumerate(graph.ops) if op in chosen}
        self.producers = {tensor: op for op in self._positions for tensor in op.outputs}

    def needed(self, tensors: Iterable[Tensor], have: Collection[Tensor] = ()) -> list[Op]:
        """The chosen ops that it takes to make `tensors` again, in order."""
        found: set[Op] = set()
        pending = list(tensors)
        while pending:
            tensor = pending.pop()
            op = self.producers.get(tensor)
            if op is not None and op not in found and tensor not in have:
                found.add(op)
                pending += op.inputs
        return sorted(found, key=self._positions.__getitem__)


def emit_again(
    emitter: Emitter, ops: Iterable[Op], copies: dict[Tensor, Tensor], reader: Op
) -> None:
    """Append recomputed copies of `ops`, which are as urgent as the op that reads them."""
    changes: Mapping[str, object] = {
        "section": Section.BACKWARD,
        "recompute": None,
        "recomputed": True,
        "priority": reader.settings.priority,
    }

    def mark(copy: Op) -> None:
        copy.settings = dataclasses.replace(copy.settings, **changes)  # type: ignore[arg-type]
        for tensor in copy.outputs:
            tensor.purpose = Purpose.RECOMPUTED

    emitter.copy_ops(ops, copies, mark)


def duplicate(graph: Graph, chosen: Collection[Op]) -> bool:
    """Make backward ops read copies of the chosen ops. Says whether any work is now done twice."""
    if not chosen:
        return False
    copier = Copier(graph, chosen)
    originals, graph.ops = graph.ops, []
    emitter = Emitter(graph)
    copies: dict[Tensor, Tensor] = {}
    repeats_work = False
    for op in originals:
        if op.settings.section is Section.BACKWARD:
            if needed := copier.needed(op.inputs, copies):
                emit_again(emitter, needed, copies, op)
                repeats_work = repeats_work or not all(map(is_view, needed))
            op.inputs = [copies.get(tensor, tensor) for tensor in op.inputs]
        graph.ops.append(op)
    prune(graph)
    return repeats_work
