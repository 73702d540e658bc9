"""Reductions across replicas."""

from collections.abc import Sequence

import jax.numpy as jnp

from ipusim._operators.graphcore.domain import graphcore, surroundings
from ipusim._operators.values import Tensor
from ipusim.ir.errors import Error
from ipusim.ir.ops.exchange import Groups
from ipusim.lowering.xla.marking import as_op

# By the number of PopART's CollectiveOperator.
OPERATORS = ("add", "mean", "mul", "min", "max", "and", "or", "square_add", "local")
_ALL, _CONSECUTIVE, _ORTHOGONAL, _UNGROUPED = range(4)


def replica_groups(replicas: int, kind: int = _ALL, size: int = 0) -> Groups:
    """The members of each group of a CommGroup, given as the number of its type and its size."""
    size = {_ALL: replicas, _UNGROUPED: 1}.get(kind, size)
    if size < 1 or replicas % size:
        raise Error(f"{replicas} replicas do not divide into groups of {size}")
    count = replicas // size
    if kind == _ORTHOGONAL:
        return tuple(tuple(range(first, replicas, count)) for first in range(count))
    return tuple(tuple(range(first, first + size)) for first in range(0, replicas, size))


def _alone(x: Tensor, combine: str) -> Tensor:
    return jnp.square(x) if combine == "square_add" else x


@graphcore("ReplicatedAllReduce")
def all_reduce(x: Tensor, *, collectiveOperator: int = 0, commGroup: Sequence[int] = ()) -> Tensor:
    replicas, combine = surroundings().replicas or 1, OPERATORS[collectiveOperator]
    if replicas == 1 or combine == "local":
        return _alone(x, combine)
    groups = replica_groups(replicas, *commGroup)
    return as_op("all_reduce", lambda x: [x], [x], groups=groups, op=combine)[0]


@graphcore("ReplicatedReduceScatter")
def reduce_scatter(
    x: Tensor, *, collectiveOperator: int = 0, commGroup: Sequence[int] = ()
) -> Tensor:
    replicas, combine = surroundings().replicas, OPERATORS[collectiveOperator]
    if replicas is None:
        raise Error("its shape depends on the number of replicas, which a session chooses")
    if replicas == 1:
        return jnp.ravel(_alone(x, combine))
    groups = replica_groups(replicas, *commGroup)
    length = -(-x.size // len(groups[0]))
    if combine != "local":
        return as_op(
            "reduce_scatter", lambda x: [x.ravel()[:length]], [x], groups=groups, op=combine
        )[0]
    ranks = {replica: rank for group in groups for rank, replica in enumerate(group)}
    (replica,) = as_op("replica_index", lambda: [jnp.int32(0)], [])
    parts = jnp.pad(jnp.ravel(x), (0, -x.size % len(groups[0]))).reshape(-1, length)
    return parts[jnp.array([ranks[each] for each in range(replicas)])[replica]]
