"""The ops that stand for JAX's collectives over the axes of the replicas."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ipusim._tracing.primitives import ints
from ipusim.ir.editing import Emitter, with_entry
from ipusim.ir.errors import Error
from ipusim.ir.graph import Tensor
from ipusim.ir.mesh import REPLICAS, Mesh, groups_along
from ipusim.ir.ops.exchange import Groups, all_replicas
from ipusim.ir.transforms.distribute.partition.reshards import rank_in

REPLICA_AXIS = "replicas"  # for collectives in a loss function or an optimizer
_REDUCTIONS = {"psum": "add", "psum_invariant": "add", "pmax": "max", "pmin": "min"}
_GATHERS = ("all_gather", "all_gather_invariant")
CASTS = ("pvary", "pbroadcast")  # which change only JAX's record of what varies between devices
COLLECTIVES = (
    *_REDUCTIONS,
    *_GATHERS,
    *CASTS,
    "axis_index",
    "ppermute",
    "reduce_scatter",
    "all_to_all",
)


def named_axes(params: dict[str, Any]) -> tuple[Hashable, ...]:
    axes = params.get("axis_name", params.get("axes", ()))
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    return tuple(axis for axis in axes if not isinstance(axis, int | np.integer | None))


class MappedAxes(NamedTuple):
    mesh: Mesh
    names: Mapping[Hashable, str]  # the axis of the mesh behind each of JAX's names

    def is_used_by(self, params: dict[str, Any]) -> bool:
        return any(axis in self.names for axis in named_axes(params))


class ReplicaAxis(NamedTuple):
    name: Hashable
    size: int

    @property
    def mapped(self) -> MappedAxes:
        return MappedAxes(((REPLICAS, self.size),), {self.name: REPLICAS})


def translate(
    e: Emitter, name: str, operands: Sequence[Tensor], params: dict[str, Any], axes: MappedAxes
) -> Sequence[Tensor]:
    if name in CASTS and "source" not in params:
        return operands
    if not axes.names.keys() >= set(used := named_axes(params)):
        raise Error(
            f"{name} at {e.origin} spans an axis that is mapped outside ipusim. Map both axes with "
            "ipusim.pmap, or put a jax.shard_map over both inside ipusim.jit."
        )
    rows = groups_along(axes.mesh, [axes.names[axis] for axis in used])
    within = ints(params.get("axis_index_groups") or all_replicas(len(rows[0])))
    groups = tuple(tuple(row[n] for n in group) for row in rows for group in within)
    if name == "axis_index":
        return [rank_in(e, rows)]
    if name in _REDUCTIONS:
        if local := tuple(axis for axis in params["axes"] if axis not in used):
            operands = [e.op("reduce", x, axes=local, op=_REDUCTIONS[name]) for x in operands]
        return e.emit("all_reduce", operands, groups=groups, op=_REDUCTIONS[name]).outputs
    if name == "ppermute":
        # This one alone counts in the mesh's order, whatever that of its axes.
        pairs = tuple(
            (row[a], row[b]) for row in map(sorted, rows) for a, b in ints(params["perm"])
        )
        return e.emit("permute", operands, pairs=pairs).outputs
    if name in _GATHERS:
        gathered = e.op("all_gather", *operands, groups=groups)
        return [_unstacked(e, gathered, params["all_gather_dimension"], params["tiled"])]
    if name == "reduce_scatter":
        parts = _stacked(e, operands[0], params["scatter_dimension"], groups, params["tiled"])
        return [e.reshape(e.op("reduce_scatter", parts, groups=groups), parts.shape[1:])]
    if name == "all_to_all":
        parts = _stacked(e, operands[0], params["split_axis"], groups, tiled=True)
        swapped = e.op("all_to_all", parts, groups=groups)
        return [_unstacked(e, swapped, params["concat_axis"], tiled=True)]
    raise Error(
        f"{name} at {e.origin} has no counterpart between replicas. Use psum, pmean, pmax, pmin, "
        "all_gather, psum_scatter, all_to_all or ppermute."
    )


def _stacked(e: Emitter, x: Tensor, axis: int, groups: Groups, tiled: bool) -> Tensor:
    """`x` cut along `axis` into one part a replica, with the parts on a leading axis."""
    if tiled:
        count = len(groups[0])
        x = e.reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return e.op("transpose", x, permutation=(axis, *range(axis), *range(axis + 1, x.rank)))


def _unstacked(e: Emitter, x: Tensor, axis: int, tiled: bool) -> Tensor:
    moved = e.op("transpose", x, permutation=(*range(1, axis + 1), 0, *range(axis + 1, x.rank)))
    if not tiled:
        return moved
    return e.reshape(moved, with_entry(x.shape[1:], axis, x.shape[0] * x.shape[axis + 1]))
