"""JAX's wrapping of negative indices, which on an IPU is part of the gather or scatter itself."""

from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.composites import Composite

_PASSED_THROUGH = ("reshape", "broadcast", "concat", "cast")


def index_wraps(graph: Graph) -> set[Op]:
    """The wraps `select(i < 0, i, i + n)`, limits and casts that feed a lookup's indices.

    A lookup's plan already pays for converting its indices, so these take no cycles of their own.
    """
    pending = [op.inputs[1] for op in graph.ops if op.has(Trait.LOOKUP)]
    losses = (op for op in graph.ops if isinstance(op, Composite) and op.name == "cross_entropy")
    pending += [x for op in losses for x in op.inputs if x.dtype.kind in "iu"]
    producers = graph.producers() if pending else {}
    found: set[Op] = set()
    seen: set[Tensor] = set()
    while pending:
        tensor = pending.pop()
        op = producers.get(tensor)
        if op is None or tensor in seen:
            continue
        seen.add(tensor)
        if op.kind in _PASSED_THROUGH:
            pending += op.inputs
            if op.kind == "cast" and op.inputs[0].dtype.kind in "iu":
                found.add(op)
        elif op.kind == "min" and op.inputs[1].is_constant:
            found.add(op)
            pending.append(op.inputs[0])
        elif op.kind == "select" and len(op.inputs) == 3:
            negative, index, wrapped = op.inputs
            test, shift = producers.get(negative), producers.get(wrapped)
            if test and shift and _applies(test, "lt", index) and _applies(shift, "add", index):
                found |= {op, test, shift}
    return found


def _applies(op: Op, kind: str, index: Tensor) -> bool:
    return op.kind == kind and op.inputs[0] is index and op.inputs[1].is_constant
