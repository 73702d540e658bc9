"""How a trainer's batch is shared out: along which axes, with what weights and random draws."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.batches import BatchSplit
from ipusim._core.draws import draws, shared_draws, shared_keys, take_shares
from ipusim._core.rows import follow
from ipusim._frontends.jax.objective import Objective
from ipusim._tracing.values import leaf_names
from ipusim.ir.dependencies import sorted_ops
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Tensor, constant
from ipusim.ir.ops.control import Loop
from ipusim.ir.program import Program


def sample_axes(objective: Objective, batch: Any) -> dict[str, int | None]:
    """For each leaf of a batch, by name. All micro-batches share one that has none."""
    declared = {f"batch/{name}": axis for name, axis in objective.batch_axes}
    leaves = zip(leaf_names(batch, "batch"), jax.tree.leaves(batch), strict=True)
    return {name: declared.get(name, 0) if np.shape(x) else None for name, x in leaves}


def sample_count(
    streams: Mapping[str, Any], axes: Mapping[str, int | None], split: BatchSplit
) -> int | None:
    sizes = {name: streams[name].shape[axis] for name, axis in axes.items() if axis is not None}
    if split.parts > 1 and len(set(sizes.values())) != 1:
        listing = ", ".join(f"{name} has {size}" for name, size in sizes.items()) or "it has none"
        raise Error(
            f"To be split into {split.parts} micro-batches, the batch needs arrays that are all "
            f"equally long, but {listing}. Close over what all samples share."
        )
    return next(iter(sizes.values()), None)


def dealt(split: BatchSplit, x: Any, axis: int | None) -> Any:
    """An array with a leading axis of micro-batches."""
    if axis is None:
        return jnp.broadcast_to(x, (split.parts, *np.shape(x)))
    return split.dealt(x, axis)


def in_parts(objective: Objective, split: BatchSplit, batch: Any) -> Any:
    leaves, tree = jax.tree.flatten(batch)
    pairs = zip(leaves, sample_axes(objective, batch).values(), strict=True)
    return jax.tree.unflatten(tree, (dealt(split, jnp.asarray(x), axis) for x, axis in pairs))


def micro_batch_shares(objective: Objective, split: BatchSplit, batch: Any) -> jax.Array:
    """Each micro-batch's weight in its step. The host works these out, since a replica needs
    the total before it has seen the other micro-batches."""
    weigh = objective.micro_batch_weight or (lambda _: 1)
    weights: Any = jax.vmap(weigh, axis_size=split.parts)(in_parts(objective, split, batch))
    if jnp.shape(weights) != (split.parts,):
        raise Error("micro_batch_weight must return one number, such as the sum of a mask.")
    by_step = weights.astype(float).reshape(split.steps, -1)
    totals = by_step.sum(1, keepdims=True)
    return (by_step / jnp.where(totals == 0, 1, totals)).ravel()


def separate_draws(
    graph: Graph, micro_batch: Tensor, split: BatchSplit, trace_whole: Callable[[], Graph]
) -> None:
    """For draws from a key that the micro-batches share, such as one in the model state."""
    shared = shared_keys(graph, {micro_batch})
    if not shared:
        return
    twins = None
    with contextlib.suppress(Exception):  # the loss may take nothing but a micro-batch
        twins = draws(trace_whole())
    shares = {op: twin for op, twin in shared_draws(draws(graph), twins).items() if op in shared}
    if shares:
        e = Emitter(graph)
        earlier = e.op("mul", micro_batch, constant(split.replicas, np.int32))
        take_shares(graph, shares, e.op("add", earlier, e.op("replica_index")))
        graph.ops = sorted_ops(graph)


def note_split_time(program: Program) -> None:
    """Says so if a loop carries a state along the axis that is split."""
    graph = program.main
    trips = {op.count for op in graph.ops if isinstance(op, Loop) and op.carried and op.sliced}
    for x in program.batch_inputs():
        axis = program.port(x.name).batch_axis
        if axis is None or x.shape[axis] == 1 or x.shape[axis] not in trips:
            continue
        loop = follow(graph, x, axis, None).obstacle
        if isinstance(loop, Loop) and loop.count == x.shape[axis]:
            program.note(
                f"{loop} steps along axis {axis} of {x.name}, which is split into micro-batches, "
                "so it starts anew in each. If that axis is time, put the samples first, or "
                "give an ONNX model its batch_axes."
            )
            return
