"""The ops that stand for JAX's collectives over the replica axis."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ipusim._tracing.primitives import ints
from ipusim.ir.editing import Emitter, with_entry
from ipusim.ir.errors import Error
from ipusim.ir.graph import Tensor
from ipusim.ir.ops.exchange import Groups, all_replicas

REPLICA_AXIS = "replicas"  # for collectives in a loss function or an optimizer
_REDUCTIONS = {"psum": "add", "pmax": "max", "pmin": "min"}


class ReplicaAxis(NamedTuple):
    name: Hashable
    size: int

    def is_used_by(self, params: dict[str, Any]) -> bool:
        axes = params.get("axis_name", params.get("axes", ()))
        return self.name in (axes if isinstance(axes, tuple) else (axes,))


def translate(
    e: Emitter, name: str, operands: Sequence[Tensor], params: dict[str, Any], axis: ReplicaAxis
) -> Sequence[Tensor]:
    groups = ints(params.get("axis_index_groups") or all_replicas(axis.size))
    if name == "axis_index":
        return [e.op("replica_index")]
    if name in _REDUCTIONS:
        local = tuple(a for a in params["axes"] if a != axis.name)
        if not all(isinstance(a, int) for a in local):
            raise Error(
                f"{name} at {e.origin} spans two mapped axes, but pmaps do not nest here. Use one "
                "pmap with axis_index_groups, or jax.vmap with an axis name inside it."
            )
        if local:
            operands = [e.op("reduce", x, axes=local, op=_REDUCTIONS[name]) for x in operands]
        return e.emit("all_reduce", operands, groups=groups, op=_REDUCTIONS[name]).outputs
    if name == "ppermute":
        return e.emit("permute", operands, pairs=ints(params["perm"])).outputs
    if name == "all_gather":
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
