"""Recomputation inside loops, such as a scan over layers or over time.

A forward loop stacks the activations of every trip for its backward loop. When the backward body
computes them again, only what they are made from has to be stacked: as a rule, the carried values.
`TrimLoops` then removes the stacks that are left unread.
"""

from ipusim.ir.editing import Emitter, clone, free_inputs
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.transforms.memory.recompute.copies import Copier, emit_again
from ipusim.ir.transforms.memory.recompute.policies import chosen_in_body, marked_ops, place_of


def recompute_across_loops(graph: Graph, policy: str) -> tuple[bool, set[Op]]:
    """Rewrite pairs of loops. Returns whether any changed, and the forward loop of every pair."""
    stackers = {
        tensor: op
        for op in graph.ops
        if op.kind == "loop" and op.settings.section is Section.FORWARD
        for tensor in op.outputs[op.attrs["carried"] :]
    }
    changed, paired = False, set()
    for backward in graph.ops:
        if backward.kind == "loop" and backward.settings.section is Section.BACKWARD:
            sources = (stackers[x] for x in _parts(backward, backward.inputs)[1] if x in stackers)
            for forward in dict.fromkeys(sources):
                paired.add(forward)
                if place_of(forward) == place_of(backward):
                    changed |= _move(forward, backward, policy)
    return changed, paired


def _parts(loop: Op, values: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """A loop's operands, or its body's inputs, as the carried, the sliced and the whole ones."""
    carried, end = loop.attrs["carried"], loop.attrs["carried"] + loop.attrs["sliced"]
    return values[:carried], values[carried:end], values[end:]


def _move(forward: Op, backward: Op, policy: str) -> bool:
    body, carried = clone(forward.attrs["body"]), forward.attrs["carried"]
    old_body = backward.attrs["body"]
    copier = Copier(body, chosen_in_body(body, policy))
    entries = dict(zip(forward.outputs[carried:], body.outputs[carried:], strict=True))
    state, rows, shared = _parts(backward, old_body.inputs)
    operands = dict(zip(old_body.inputs, backward.inputs, strict=True))
    replaced = {
        row: entries[operands[row]]
        for row in rows
        if entries.get(operands[row]) in copier.producers
    }
    needed = copier.needed(replaced.values())
    leaves = free_inputs(needed)

    _, own_rows, own_shared = _parts(forward, body.inputs)
    given = dict(zip(body.inputs, forward.inputs, strict=True))
    at_hand = {entry: stack for stack, entry in entries.items()}
    at_hand.update((x, given[x]) for x in (*own_rows, *own_shared))
    missing = [leaf for leaf in leaves if leaf not in at_hand]
    saving = sum(x.nbytes for x in set(replaced.values())) - sum(x.nbytes for x in missing)
    if not needed or (saving <= 0 and not marked_ops(body)):
        return False

    for leaf in missing:
        at_hand[leaf] = Tensor((forward.attrs["count"], *leaf.shape), leaf.dtype)
        forward.outputs.append(at_hand[leaf])
        body.outputs.append(leaf)
    forward.attrs["body"] = body

    # The new backward body: the copies, then the old body.
    rows = [row for row in rows if row not in replaced]
    mapping = {x: Tensor(x.shape, x.dtype, x.name) for x in (*state, *rows, *shared)}
    for leaf in leaves:
        mapping[leaf] = Tensor(leaf.shape, leaf.dtype)
        operands[leaf] = at_hand[leaf]
        (shared if leaf in own_shared else rows).append(leaf)
    inputs = [*state, *rows, *shared]
    emitter = Emitter(Graph(old_body.name, [mapping[x] for x in inputs]))
    emit_again(emitter, needed, mapping, backward)
    mapping.update((row, mapping[entry]) for row, entry in replaced.items())
    emitter.copy_ops(old_body.ops, mapping)
    emitter.graph.outputs = [mapping.get(tensor, tensor) for tensor in old_body.outputs]
    backward.inputs = [operands[x] for x in inputs]
    backward.attrs.update(body=emitter.graph, sliced=len(rows))
    return True
