"""Scans over layers: how to tell one, and which ops of its graph have a row for each layer."""

from collections.abc import Callable, Sequence

from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.elementwise import Cast
from ipusim.ir.ops.markers import Gradient
from ipusim.ir.transforms.memory.sharding.cuts import cut_at
from ipusim.ir.transforms.memory.sharding.forms import Cut, Split
from ipusim.ir.transforms.memory.sharding.network import Node, leaf, spread, touching

ROWS = Split(0)


def layer_scans(graph: Graph) -> list[Loop]:
    """The loops whose trips multiply by weights of their own, which outweigh those they share."""
    held = set(graph.inputs)
    found = []
    for op in graph.ops:
        if (op.has(Trait.VIEW) or isinstance(op, Cast)) and op.inputs[0] in held:
            held.add(op.output)
        elif isinstance(op, Loop) and not op.role and (op.count or 0) > 1:
            own, shared = (sum(x.nbytes for x in each if x in held) for each in op.operands[1:])
            inside = (inner for below in op.body.graphs() for inner in below.ops)
            if own > shared and any(inner.has(Trait.PRODUCT) for inner in inside):
                found.append(op)
    return found


def layer_cuts(
    graph: Graph, loops: Sequence[Loop], is_wanted: Callable[[Op], bool] = lambda op: True
) -> tuple[dict[Op, Cut], set[Tensor]]:
    """The cuts along the axis that these loops, of one count, step through, and the inputs of the
    graph that lead with it."""
    count = loops[0].trips
    nodes = [leaf(op) for op in graph.ops if not isinstance(op, Gradient) and is_wanted(op)]
    nodes += [Node([], [x]) for x in graph.inputs]
    nodes += [Node([new], [old]) for old, new in graph.updates.items()]
    for op in graph.ops:
        if isinstance(op, Gradient):
            nodes += [Node([x], [dx]) for x, dx in zip(op.wrt, op.outputs, strict=True)]

    def cut(node: Node, x: Tensor, split: Split) -> Cut | None:
        op = node.op
        if op is None:
            is_fit = split == ROWS and x.shape[0] == count
            return Cut((split,) * len(node.inputs), (split,)) if is_fit else None
        if isinstance(op, Loop):
            found = _loop_cut(op)
            is_stack = x in op.operands.scanned or x in op.stacks
            return found if is_stack and split == ROWS and op.count == count else None
        if op.subgraphs or op.resources or not (found := cut_at(op, x, split, count)):  # type: ignore[assignment]
            return None
        splits = [form for form in (*found.inputs, *found.outputs) if isinstance(form, Split)]
        is_plain = all(form is None or isinstance(form, Split) for form in found.inputs)
        return found if is_plain and all(form.groups == 1 for form in splits) else None

    seeds = [(x, ROWS) for loop in loops for x in (*loop.operands.scanned, *loop.stacks)]
    cuts = spread(seeds, touching(nodes), cut)
    inputs = {node.outputs[0] for node in cuts if not node.op and not node.inputs}
    return {node.op: each for node, each in cuts.items() if node.op}, inputs


def _loop_cut(loop: Loop) -> Cut:
    carried, scanned, captured = loop.operands
    inputs = (*[None] * len(carried), *[ROWS] * len(scanned), *[None] * len(captured))
    return Cut(inputs, (*[None] * len(carried), *[ROWS] * len(loop.stacks)))
