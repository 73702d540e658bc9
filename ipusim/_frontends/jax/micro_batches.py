"""How a trainer's batch is shared out: along which axes, with what weights and random draws."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipusim._core.batches import BatchSplit
from ipusim._core.draws import (
    counts,
    draws,
    feeding_keys,
    row_counts,
    shared_draws,
    shared_keys,
    take_shares,
)
from ipusim._core.rows import follow
from ipusim._frontends.jax.objective import Objective
from ipusim._tracing.collectives import REPLICA_AXIS, ReplicaAxis
from ipusim._tracing.importer import trace
from ipusim._tracing.values import leaf_names
from ipusim.ir.dependencies import sorted_ops
from ipusim.ir.editing import Emitter
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Op, constant
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.lookups import Gather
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


class Forward(NamedTuple):
    """The loss of one micro-batch, from the state, the micro-batch and its index in the step."""

    graph: Graph
    results: Any  # the types of the loss, the loss scale, the model state and the auxiliary outputs
    has_own_draws: bool  # it takes its share of draws that the loss function would repeat
    starts_anew: Loop | None  # a loop that carries a state along the samples


def trace_forward(objective: Objective, split: BatchSplit, state: Any, batch: Any) -> Forward:
    """`batch` is the global one."""

    def forward(state: Any, batch: Any, micro_batch: Any) -> Any:
        part = micro_batch * split.replicas + jax.lax.axis_index(REPLICA_AXIS)
        loss, model_state, aux = objective.forward(state, batch, part)
        return loss, objective.scale(state), model_state, aux

    def traced(by: BatchSplit) -> Any:
        leaves, tree = jax.tree.flatten(batch)
        axes = sample_axes(objective, batch)
        part = jax.tree.unflatten(tree, map(by.micro_shape, axes, leaves, axes.values()))
        axis, index = ReplicaAxis(REPLICA_AXIS, split.replicas), jax.ShapeDtypeStruct((), np.int32)
        return trace(forward, state, part, index, name="train_step", axis=axis)

    graph, results, captured = traced(split)
    if captured:
        raise Error("The loss function closes over a traced value. Pass it in the batch.")
    shared, loops = shared_keys(graph, {graph.inputs[-1]}), _recurrences(graph)
    if split.parts_of_step == 1 or not (shared or loops):
        return Forward(graph, results, False, None)
    whole = None
    with contextlib.suppress(Exception):  # the loss may take nothing but a micro-batch
        whole = traced(BatchSplit(split.steps, 1, 1)).graph
    pairs = zip(loops, _recurrences(whole) if whole else (), strict=False)
    shortened = next((loop for loop, twin in pairs if loop.count != twin.count), None)
    return Forward(graph, results, _separate_draws(graph, shared, whole, split), shortened)


def _recurrences(graph: Graph) -> list[Loop]:
    return [op for op in graph.ops if isinstance(op, Loop) and op.carried and op.sliced]


def _separate_draws(graph: Graph, shared: set[Op], whole: Graph | None, split: BatchSplit) -> bool:
    """For draws from a key that the micro-batches share, such as one in the model state."""
    twins = shared_draws(draws(graph), draws(whole) if whole else None)
    shares = {op: twin for op, twin in twins.items() if op in shared}
    if whole and shared:
        keys, counters = feeding_keys(graph), row_counts(counts(graph), counts(whole))
        shares |= {op: twin for op, twin in counters.items() if op.output in keys}
    if shares:
        e = Emitter(graph)
        earlier = e.op("mul", graph.inputs[-1], constant(split.replicas, np.int32))
        take_shares(graph, shares, e.op("add", earlier, e.op("replica_index")))
        graph.ops = sorted_ops(graph)
    return bool(shares)


def note_doubtful_split(program: Program, forward: Forward) -> None:
    """Says so if the axis that is split looks like time, or like that of a shared table."""
    graph, batch = program.main, program.batch_inputs()
    if forward.starts_anew:
        program.note(
            f"{forward.starts_anew} carries a state along the axis that is split, so it starts "
            "anew in each micro-batch. If that axis is time, put the samples first, or give an "
            "ONNX model its batch_axes."
        )
    tables = {op.inputs[0] for op in graph.ops if isinstance(op, Gather)}
    for x in filter(tables.__contains__, batch):
        axis = program.port(x.name).batch_axis
        if axis is None or x.shape[axis] == 1:
            continue
        lookup = follow(graph, x, axis, None).obstacle
        if isinstance(lookup, Gather) and lookup.inputs[0] is x:
            program.note(
                f"{lookup} looks up rows of {x.name}, of which each micro-batch has only its own. "
                "If all samples share it, close over it, or give it None in an ONNX model's "
                "batch_axes."
            )
