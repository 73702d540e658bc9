"""A JAX function of named arrays as a program, for the front ends that trace one."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from ipusim._core.batches import BatchSplit
from ipusim._tracing.collectives import ReplicaAxis
from ipusim._tracing.importer import distinguish_names, trace
from ipusim._tracing.values import leaf_names
from ipusim.ir.errors import Error
from ipusim.ir.graph import Residence
from ipusim.ir.ports import Anchor, Port, Role
from ipusim.ir.program import Program

_ADVICE = (
    "With replicas, accumulation or device_iterations, a function runs once for each "
    "micro-batch and its results are joined. To train use ipusim.Trainer, and to "
    "combine replicas yourself use ipusim.pmap."
)
Shapes = Mapping[str, jax.ShapeDtypeStruct]


class Function(NamedTuple):
    program: Program
    results: Any  # the function's result, with a ShapeDtypeStruct for each of the program's outputs
    captured: list[Any]  # tracers of an outer transformation; they are the program's last inputs


def trace_function(
    function: Callable[..., Any],
    shapes: Shapes,
    name: str,
    resident: Collection[str],
    ports: Mapping[str, Port],
    axis: ReplicaAxis | None = None,
) -> Function:
    """`function` takes one array for each of `shapes`. The `resident` ones stay on the device."""
    graph, results, captured = trace(function, *shapes.values(), name=name, axis=axis)
    program = Program(graph, leaf_names(results, "result"), replicas=axis.size if axis else 1)
    names = [*shapes, *(f"captured/{number}" for number in range(len(captured)))]
    for x, own in zip(graph.inputs, names, strict=True):
        home = Residence.DEVICE if own in resident else Residence.HOST
        program.declare(x, own, home, ports.get(own, Port()))
    distinguish_names(graph)
    return Function(program, results, captured)


def trace_by_rows(
    function: Callable[..., Any],
    shapes: Shapes,
    name: str,
    split: BatchSplit,
    resident: Collection[str],
    batch: Collection[str],
) -> Function:
    """The program of one micro-batch. If there are several, each result needs a row a sample."""
    is_split = split.parts > 1
    samples = {own: shapes[own] for own in batch}
    micro = dict(zip(samples, split.micro_shapes(samples), strict=True))
    ports = {own: Port(Role.BATCH, 0 if x.shape else None, is_split) for own, x in samples.items()}
    shared = shapes.keys() - samples.keys() if is_split else ()
    traced = trace_function(function, {**shapes, **micro}, name, {*resident, *shared}, ports)
    program = traced.program
    lengths = {x.shape[0] for x in samples.values() if x.shape}
    program.samples = next(iter(lengths)) if len(lengths) == 1 else None
    if not is_split:
        return traced

    if not lengths:
        raise Error(f"No argument has a batch axis to split. {_ADVICE}")
    whole = jax.tree.leaves(jax.eval_shape(function, *shapes.values()))
    parts = jax.tree.leaves(traced.results)
    for own, part, full in zip(program.output_names, parts, whole, strict=True):
        if not part.shape or full.shape != (part.shape[0] * split.parts, *part.shape[1:]):
            raise Error(f"{own}, of shape {full.shape}, has no row for each sample. {_ADVICE}")
    program.anchors = dict.fromkeys(program.output_names, Anchor("all"))
    return traced
