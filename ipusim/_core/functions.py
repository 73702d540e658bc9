"""A JAX function of named arrays as a program, for the front ends that trace one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ipusim._core.batches import BatchSplit
from ipusim._core.draws import counts, draws, feeding_keys, row_counts, shared_draws, take_shares
from ipusim._core.rows import BatchAxes, Doubt, choices, integer_sources, looks_up_rows
from ipusim._tracing.collectives import ReplicaAxis
from ipusim._tracing.importer import distinguish_names, trace
from ipusim._tracing.values import leaf_names
from ipusim.ir.editing import Emitter, with_entry
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Op, Residence, Spec, Tensor
from ipusim.ir.ports import Anchor, Port, Role
from ipusim.ir.program import Program

_ADVICE = (
    "With replicas, accumulation or device_iterations, a function runs once for each "
    "micro-batch and its results are joined. To train use ipusim.Trainer, and to "
    "combine replicas yourself use ipusim.pmap."
)
DOUBTFUL_BATCH = "The batch was taken to be"  # how the note on a split that may be wrong begins
_COUNTS = "the function computes with the number of samples"
_LARGEST_COMPARED = 2**16  # elements; a larger constant is a weight
Shapes = Mapping[str, jax.ShapeDtypeStruct]


class Function(NamedTuple):
    program: Program
    results: Any  # the function's result, with a ShapeDtypeStruct for each of the program's outputs
    captured: list[Any]  # the values of its last inputs, such as an outer transformation's tracers
    split: BatchSplit = BatchSplit(1, 1, 1)
    result_axes: Sequence[int] = ()  # along which the micro-batches of each output join

    def dealt(self, name: str, x: Any) -> Any:
        """An argument as the runner takes it."""
        axis = self.program.port(name).batch_axis
        return x if self.split.parts == 1 or axis is None else self.split.dealt(x, axis)

    def joined(self, outputs: Sequence[Any]) -> list[Any]:
        if self.split.parts == 1:
            return list(outputs)
        shapes = (y.shape for y in self.program.main.outputs)
        return list(map(self.split.joined, outputs, shapes, self.result_axes))


class Batch(NamedTuple):
    """What a front end knows of the inputs that hold samples."""

    axes: BatchAxes
    # If they are a guess: the argument by which a user can state them, and other likely inputs.
    stated_by: str = ""
    others: BatchAxes | None = None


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
    batch: Batch,
    is_check: Callable[[str], bool] = lambda output: False,
) -> Function:
    """The program of one micro-batch. If there are several, each result needs a row a sample."""

    def traced(axes: BatchAxes) -> Function:
        is_split = split.parts > 1
        micro = {own: split.micro_shape(own, shapes[own], axis) for own, axis in axes.items()}
        ports = {own: Port(Role.BATCH, axis, is_split) for own, axis in axes.items()}
        shared = shapes.keys() - axes.keys() if is_split else ()
        part = trace_function(function, {**shapes, **micro}, name, {*resident, *shared}, ports)
        lengths = {shapes[own].shape[axis] for own, axis in axes.items() if axis is not None}
        part.program.samples = next(iter(lengths)) if len(lengths) == 1 else None
        checks = filter(is_check, part.program.output_names)
        part.program.ports.update(dict.fromkeys(checks, Port(Role.CHECK)))
        if is_split and not lengths:
            raise Error(f"No argument has a batch axis to split. {_ADVICE}")
        return _joinable(part, whole, split) if is_split else part

    if split.parts == 1:
        return traced(batch.axes)
    whole = trace_function(function, shapes, name, (), {})
    whole.program.remove_outputs(is_check)
    failure, doubtful, its_axes = None, None, None  # a split of a function that counts samples
    for axes, doubt in choices(whole.program.main, batch.axes, batch.others or {}):
        if axes == its_axes:
            break
        # Only the guess overrules such a split, or what the user has stated.
        if (doubtful or not batch.stated_by) and axes != batch.axes:
            continue
        try:
            part = traced(axes)
        except Exception as error:  # the user would expect to hear why the guess failed
            failure = error if axes == batch.axes else failure
            continue
        if doubt or not _counts_samples(part.program.main, whole.program.main):
            return _finished(part, whole, _reason(doubt), batch.stated_by)
        doubtful, its_axes = part, axes
    if doubtful:
        return _finished(doubtful, whole, _COUNTS, batch.stated_by)
    if isinstance(failure, Error) or not batch.stated_by:
        raise failure or AssertionError("the guess is among the choices")
    raise Error(
        f"{name} fails on a micro-batch of {', '.join(batch.axes)}: {failure} If that is not "
        f"the batch, state it with {batch.stated_by}."
    ) from failure


def _joinable(part: Function, whole: Function, split: BatchSplit) -> Function:
    program, axes = part.program, []
    wholes = dict(zip(whole.program.output_names, whole.program.main.outputs, strict=True))
    for name, y in zip(program.output_names, program.main.outputs, strict=True):
        grown = [with_entry(y.shape, axis, n * split.parts) for axis, n in enumerate(y.shape)]
        shape = wholes[name].shape if name in wholes else grown[0]  # a check has a row a part
        if shape not in grown:
            raise Error(f"{name}, of shape {shape}, has no row for each sample. {_ADVICE}")
        axes.append(grown.index(shape))
    program.anchors = dict.fromkeys(program.output_names, Anchor("all"))
    return part._replace(split=split, result_axes=axes)


def _reason(doubt: Doubt) -> str:
    if isinstance(doubt, Op):
        return f"{doubt} mixes samples, or is not known to keep them apart"
    return f"no result has a row for each of {doubt}" if doubt else ""


def _finished(part: Function, whole: Function, reason: str, stated_by: str) -> Function:
    """With each micro-batch's own draws, and a note if the results may not be the whole batch's."""
    program, graph, twin = part.program, part.program.main, whole.program.main
    if stated_by and (why := reason or _COUNTS * _counts_samples(graph, twin)):
        names = ", ".join(x.name for x in program.batch_inputs())
        program.note(
            f"{DOUBTFUL_BATCH} {names}, but {why}. Each micro-batch sees only its own, so "
            f"the results may differ from the whole batch's. State the batch with {stated_by}."
        )
    shares = shared_draws(draws(graph), draws(twin))
    counters = row_counts(counts(graph), counts(twin))
    # Where samples mix, or rows are looked up, a count may be a place in the micro-batch.
    keys, indices = feeding_keys(graph), _indices(graph, program.batch_inputs())
    shares |= {
        op: other
        for op, other in counters.items()
        if op.output in keys or (reason in ("", _COUNTS) and op.output not in indices)
    }
    if not shares:
        return part
    number = Emitter(graph).parameter(Spec((), np.dtype(np.int32)))
    program.declare(number, "<micro-batch>", Residence.HOST, Port(per_replica=True))
    take_shares(graph, shares, number)
    return part._replace(captured=[*part.captured, np.arange(part.split.parts, dtype=np.int32)])


def _indices(graph: Graph, batch: Collection[Tensor]) -> set[Tensor]:
    """The integers that make up the indices of rows of what is computed from `batch`."""
    varying, indices = set(batch), []
    for op in graph.ops:
        if looks_up_rows(op) and op.inputs[0] in varying:
            indices.append(op.inputs[1])
        if not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
    return integer_sources(graph, indices)


def _counts_samples(micro: Graph, whole: Graph) -> bool:
    """Whether numbers are written into the whole trace that a micro-batch's lacks."""
    if len(counts(micro)) != len(counts(whole)):
        return True
    return not _constants(whole, _indices(whole, whole.inputs)) <= _constants(micro, ())


def _constants(graph: Graph, skipped: Collection[Tensor]) -> set[bytes]:
    """The sets of distinct values, so that a tiled constant equals a longer one."""
    operands = {x for each in graph.graphs() for op in each.ops for x in op.inputs}
    return {
        np.unique(x.data).tobytes()
        for x in operands
        if x.data is not None and x not in skipped and x.size <= _LARGEST_COMPARED
    }
