"""Partitioning: one program for every device of a mesh, with its collectives written out.

It goes one axis of the mesh at a time, after autodiff. All graphs become one `Network`, and
`cutting` says how each of its nodes can be cut. `annotated`, `tensor_parallel` and `weights` choose
the cuts and `rewriting` makes them. `chains` and `reshards` emit the collectives between them.
"""

from dataclasses import dataclass, field

from ipusim.ir.editing import Emitter, clone_program, rewrite
from ipusim.ir.graph import Op, Tensor, Trait, constant
from ipusim.ir.mesh import REPLICAS, TENSOR_PARALLEL, Mesh, groups_along, size_of, users_axes
from ipusim.ir.ops.exchange import Grouped, Permute, ReplicaIndex
from ipusim.ir.ops.shardings import Constraint, Manual
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.distribute.partition import annotated, tensor_parallel, weights
from ipusim.ir.transforms.distribute.partition.chains import shorten_chains
from ipusim.ir.transforms.distribute.partition.cutting import Cutter
from ipusim.ir.transforms.distribute.partition.reshards import lower_reshard
from ipusim.ir.transforms.distribute.placement import Costs
from ipusim.ir.transforms.memory.sharding.network import Network, unshare
from ipusim.ir.transforms.simplify.prune import Prune

__all__ = ["Partition", "widen"]

_ROOM = 2  # tile memory is scarce, and small collectives cost more than their bytes on the links


@dataclass(frozen=True)
class Partition(Pass):
    """Along every axis of `program.mesh` and, with `shards_weights`, along the replicas too."""

    costs: Costs = field(repr=False)
    shards_weights: bool = False

    follows = ("Autodiff", "Recompute", "WidenAccumulators")
    precedes = ("ShardOptimizerState", "MergeCollectives", "Offload", "MainLoops")

    def run(self, program: Program) -> None:
        axes = users_axes(program.mesh)
        is_manual = any(isinstance(op, Manual) for op in program.ops())
        if len(axes) > 1 and not is_manual:  # an axis is cut blind to the later ones
            axes = min(axes, axes[::-1], key=lambda order: _trial(program, order))
        _follow_annotations(program, axes)
        if TENSOR_PARALLEL in dict(program.mesh):
            tensor_parallel.partition(program, _cutter(program, TENSOR_PARALLEL), self.costs)
        if self.shards_weights and REPLICAS not in dict(program.mesh):
            program.note("shard_weights has no effect with one replica.")
        elif self.shards_weights:
            weights.partition(program, _cutter(program, REPLICAS))
        if program.mesh:
            _lower(program)


def _cutter(program: Program, axis: str, room: float = 0) -> Cutter:
    unshare(program.main)
    return Cutter(axis, groups_along(program.mesh, [axis]), room)


def _follow_annotations(program: Program, axes: list[str]) -> None:
    sizes = dict(program.mesh)
    for n, axis in enumerate(axes, 1):
        later = {name: sizes[name] for name in axes[n:]}
        annotated.partition(program, _cutter(program, axis, _ROOM), later)
    for graph in program.graphs():
        rewrite(graph, lambda _, op: op.inputs if isinstance(op, Constraint) else None)


def _lower(program: Program) -> None:
    for graph in program.graphs():
        shorten_chains(graph)
        rewrite(graph, lower_reshard)
    Prune().run(program)


def _trial(program: Program, axes: list[str]) -> float:
    """The bytes that collectives pass if the axes are cut in this order."""
    program = clone_program(program)
    _follow_annotations(program, axes)
    _lower(program)
    nodes = Network(program.main).nodes
    return sum(
        node.runs * max(x.nbytes for x in node.tensors)
        for node in nodes
        if node.op and node.inputs and node.op.has(Trait.COLLECTIVE)
    )


def widen(program: Program, axes: Mesh) -> None:
    """Make each replica a mesh of devices with these axes, which so far all do the same."""
    count = size_of(axes)
    program.mesh = tuple(axis for axis in ((REPLICAS, program.replicas), *axes) if axis[1] > 1)
    program.replicas *= count

    def renumber(e: Emitter, op: Op) -> list[Tensor] | None:
        if isinstance(op, ReplicaIndex):
            return [e.op("div", e.op("replica_index"), constant(count, op.output.dtype))]
        if isinstance(op, Grouped):
            op.groups = tuple(
                tuple(count * replica + n for replica in group)
                for group in op.groups
                for n in range(count)
            )
        elif isinstance(op, Permute):
            op.pairs = tuple(
                (count * a + n, count * b + n) for a, b in op.pairs for n in range(count)
            )
        return None

    for graph in program.graphs() if count > 1 else ():
        rewrite(graph, renumber)
