"""Makes cheap tensors again where they are needed, so that they need not be sent or kept."""

from collections.abc import Callable, Hashable

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops.movement import Iota
from ipusim.ir.transforms.simplify.prune import prune
from ipusim.ir.views import is_view


def is_free(op: Op) -> bool:
    """Whether an op does no work, and its operand is no larger than its result."""
    return isinstance(op, Iota) or (is_view(op) and op.output.size >= op.inputs[0].size)


def repeat_for_readers(
    graph: Graph,
    group: Callable[[Op], Hashable],
    is_cheap: Callable[[Op, Op], bool],
    adopt: Callable[[Op, Op, Op], None],
) -> None:
    """Give each group of ops its own copies of the cheap ops that it reads from other groups.

    A group of None takes no copies. `is_cheap` is given an op and its reader, and `adopt` a copy,
    its original and its reader.
    """
    producers, groups = graph.producers(), dict(zip(graph.ops, map(group, graph.ops), strict=True))
    position = {op: index for index, op in enumerate(graph.ops)}
    originals, graph.ops = graph.ops, []
    emitter = Emitter(graph)
    copies: dict[Hashable, dict[Tensor, Tensor]] = {}
    operands: dict[Op, list[Tensor]] = {}
    for reader in originals:
        own = groups[reader]
        for op in map(producers.get, reader.inputs):
            if op and groups[op] != own:
                break
        else:
            graph.ops.append(reader)
            continue
        mapping = copies.setdefault(own, {})
        needed: set[Op] = set()
        pending = [] if own is None else list(reader.inputs)
        while pending:
            x = pending.pop()
            op = producers.get(x)
            is_new = op and x not in mapping and op not in needed
            if op and is_new and groups[op] != own and is_cheap(op, reader):
                needed.add(op)
                pending += op.inputs
        for op in sorted(needed, key=position.__getitem__):
            (copy,) = emitter.copy_ops([op], mapping)
            adopt(copy, op, reader)
        operands[reader] = [mapping.get(x, x) for x in reader.inputs]
        graph.ops.append(reader)
    if len(graph.ops) > len(originals):
        for op, inputs in operands.items():
            op.inputs = inputs
        prune(graph)


def take_settings(copy: Op, _: Op, reader: Op) -> None:
    copy.settings = reader.settings
