"""Takes out of a scan over layers the small tables that every layer would make alike."""

import dataclasses
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite, unshared
from ipusim.ir.graph import Op, Tensor, Trait
from ipusim.ir.ops.control import Loop, Parts
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.layers import layer_scans
from ipusim.ir.transforms.simplify.prune import prune

_MOST_BYTES = 2**20  # of a table, such as the sines of rotary positions


@dataclass(frozen=True)
class HoistInvariants(Pass):
    precedes = ("PlaceOps", "Autodiff")

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            if scans := layer_scans(graph):
                rewrite(graph, lambda e, op, scans=scans: _hoist(e, op) if op in scans else None)  # type: ignore[misc,arg-type]


def _hoist(e: Emitter, loop: Loop) -> None:
    body = unshared(loop.body)
    given = dict(zip(body.inputs, loop.inputs, strict=True))
    carried, scanned, captured = loop.parts(body.inputs)
    fixed, moved = set(captured), []
    for op in body.ops:
        is_plain = not op.traits.isdisjoint([Trait.ELEMENTWISE, Trait.VIEW, Trait.MOVEMENT])
        is_free = is_plain and not op.after and op.output.nbytes <= _MOST_BYTES
        if is_free and all(x in fixed or x.is_constant for x in op.inputs):
            fixed.add(op.output)
            moved.append(op)
    if not any(op.has(Trait.ELEMENTWISE) and op.output.size > 1 for op in moved):
        return
    # A view at the end stays inside, where it takes no memory.
    inside = {op for op in moved if op.has(Trait.VIEW) or not op.inputs}
    tables: list[Tensor] = [op.output for op in moved if op not in inside]
    e.copy_ops(moved, given, _outside)
    body.ops = [op for op in body.ops if op in inside or op not in moved]
    body.inputs += tables
    prune(body)
    read, loop.body = body.reads(), body
    loop.rebind(Parts(carried, scanned, [x for x in (*captured, *tables) if read[x]]), given)


def _outside(op: Op) -> None:
    op.settings = dataclasses.replace(op.settings, recompute=None)
