"""Recomputation inside loops, such as a scan over layers or over time.

A forward loop stacks the activations of every trip for its backward loop. When the backward body
computes them again, only what they are made from has to be stacked: as a rule, the carried values.
`TrimLoops` then removes the stacks that are left unread.
"""

import dataclasses

from ipusim.ir.editing import Emitter, clone, free_inputs
from ipusim.ir.graph import Graph, Op, Section, Tensor
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.transforms.memory.recompute.copies import Copier, emit_again
from ipusim.ir.transforms.memory.recompute.policies import chosen_in_body, marked_ops, place_of


def recompute_across_loops(graph: Graph, policy: str) -> tuple[bool, set[Op]]:
    """Rewrite pairs of loops. Returns whether any changed, and the forward loop of every pair."""
    stackers = {
        tensor: op
        for op in graph.ops
        if isinstance(op, Loop) and op.settings.section is Section.FORWARD
        for tensor in op.stacks
    }
    changed = False
    paired: set[Op] = set()
    for backward in graph.ops:
        if isinstance(backward, Loop) and backward.settings.section is Section.BACKWARD:
            sources = (stackers[x] for x in backward.operands.scanned if x in stackers)
            for forward in dict.fromkeys(sources):
                paired.add(forward)
                if place_of(forward) == place_of(backward):
                    changed |= _move(forward, backward, policy)
    return changed, paired


def _move(original: Loop, backward: Loop, policy: str) -> bool:
    forward = dataclasses.replace(original, attrs={**original.attrs, "body": clone(original.body)})
    body, old_body = forward.body, backward.body
    copier = Copier(body, chosen_in_body(body, policy))
    entries, operands = forward.stacks, backward.bindings
    state, rows, shared = backward.parameters
    replaced = {
        row: entries[operands[row]]
        for row in rows
        if entries.get(operands[row]) in copier.producers
    }
    needed = copier.needed(replaced.values())
    leaves = free_inputs(needed)

    (_, own_rows, own_shared), given = forward.parameters, forward.bindings
    at_hand = {entry: stack for stack, entry in entries.items()}
    at_hand.update((x, given[x]) for x in (*own_rows, *own_shared))
    missing = [leaf for leaf in leaves if leaf not in at_hand]
    saving = sum(x.nbytes for x in set(replaced.values())) - sum(x.nbytes for x in missing)
    if not needed or (saving <= 0 and not marked_ops(body)):
        return False

    original.body = body
    at_hand.update((leaf, original.add_stack(leaf)) for leaf in missing)

    # The new backward body: the copies, then the old body.
    rows = [row for row in rows if row not in replaced]
    mapping = {x: x.twin() for x in (*state, *rows, *shared)}
    for leaf in leaves:
        mapping[leaf] = Tensor(leaf.shape, leaf.dtype)
        operands[leaf] = at_hand[leaf]
        (shared if leaf in own_shared else rows).append(leaf)
    parameters = Parts(*([mapping[x] for x in part] for part in (state, rows, shared)))
    bindings = {new: operands[old] for old, new in mapping.items()}
    emitter = Emitter(Graph(old_body.name))
    emit_again(emitter, needed, mapping, backward)
    mapping.update((row, mapping[entry]) for row, entry in replaced.items())
    emitter.copy_ops(old_body.ops, mapping)
    emitter.graph.outputs = [mapping.get(tensor, tensor) for tensor in old_body.outputs]
    backward.body = emitter.graph
    backward.rebind(parameters, bindings)
    return True
