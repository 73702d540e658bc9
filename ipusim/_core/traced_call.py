"""One signature of a JAX function, as a program with the glue that runs it on pytrees."""

from collections.abc import Collection, Sequence
from typing import Any

import jax

from ipusim._core.batches import BatchSplit
from ipusim._core.derivative import differentiable
from ipusim._core.prepared import Prepared
from ipusim._core.options import Options
from ipusim._tracing.arguments import Arguments
from ipusim._tracing.importer import distinguish_names, trace
from ipusim._tracing.values import from_ir, leaf_names, to_ir
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Kind, Spec, Tensor
from ipusim.ir.program import Anchor, Program
from ipusim.lowering.xla.host_passes.checks import FAULT_OUTPUT
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.evaluate import Evaluator
from ipusim.lowering.xla.numerics.faults import checked


class TracedCall:
    """`resident` names the inputs that stay on the device, and `batch` those that hold samples.

    With replicas, accumulation or device iterations, the function is traced for one micro-batch
    and its results are joined again, so each must have one row a sample.
    """

    def __init__(
        self,
        arguments: Arguments,
        target: Target,
        options: Options,
        resident: Collection[str] = (),
        batch: Collection[str] | None = None,
        donated: bool = True,
    ) -> None:
        self.arguments = arguments
        self._split = split = BatchSplit.of(options)
        self._batch = _guess_batch(arguments, resident) if batch is None else list(batch)
        shapes = dict(arguments.shapes)
        micro = split.micro_shapes({name: shapes[name] for name in self._batch})
        shapes.update(zip(self._batch, micro, strict=True))
        self._graph, results, self._captured = trace(
            arguments.call, *shapes.values(), name=arguments.title
        )
        self._results, self._tree = jax.tree.flatten(results)

        graph = self._graph
        shared = shapes.keys() - set(self._batch) if split.parts > 1 else set()
        self._names = name_inputs(graph, list(shapes), {*resident, *shared})
        program = Program(graph, leaf_names(results, "result"))
        program.batch_axes = {name: 0 for name in self._batch if shapes[name].shape}
        lengths = {arguments.shapes[name].shape[0] for name in program.batch_axes}
        program.samples = lengths.pop() if len(lengths) == 1 else None
        if split.parts > 1:
            self._require_rows(program)
            program.anchors = dict.fromkeys(program.output_names, Anchor("all"))
            program.per_replica = set(self._batch)
        elif donated:
            graph.updates = reused_buffers(graph)
        weights = {*resident} - {variable.name for variable in graph.updates}
        program.roles = {name: "weights" for name in self._names if name in weights}
        program.batch_is_guessed = batch is None and split.parts == 1

        def retrace(other: Options) -> Prepared:
            return TracedCall(arguments, target, other, resident, batch, donated).prepared

        self.prepared = Prepared(program, target, options, retrace)

    def run(self, leaves: Sequence[Any]) -> Any:
        self.prepared.announce()
        values = [to_ir(x) for x in (*leaves, *self._captured)]
        outputs, fault = differentiable(self._run, self._as_imported, self.prepared)(*values)
        return checked(jax.tree.unflatten(self._tree, map(from_ir, outputs, self._results)), fault)

    def _run(self, *values: Any) -> tuple[list[Any], Any]:
        split, source = self._split, self.prepared.source
        given = dict(zip(self._names, values, strict=True))
        for name in self._batch:
            given[name] = split.deal(given[name], shared=name not in source.batch_axes)
        outputs = self.prepared.run(given).outputs
        fault = outputs.get(FAULT_OUTPUT)
        if split.parts == 1:
            return [outputs[name] for name in source.output_names], fault
        return [
            split.collect(outputs[name], y.shape).reshape(split.parts * y.shape[0], *y.shape[1:])
            for name, y in zip(source.output_names, source.main.outputs, strict=True)
        ], fault

    def _as_imported(self, *values: Any) -> list[Any]:
        graph, parts = self._graph, self._split.parts

        def run(*arguments: Any) -> list[Any]:
            return Evaluator().run(graph, arguments)[: len(graph.outputs)]

        if parts == 1:
            return run(*values)
        axes = [self.prepared.source.batch_axes.get(name) for name in self._names]
        rows = [
            x if axis is None else x.reshape(parts, *tensor.shape)
            for x, axis, tensor in zip(values, axes, graph.inputs, strict=True)
        ]
        return [y.reshape(-1, *y.shape[2:]) for y in jax.vmap(run, tuple(axes))(*rows)]

    def _require_rows(self, program: Program) -> None:
        advice = (
            "With replicas, accumulation or device_iterations, a function runs once for each "
            "micro-batch and its results are joined. To train use ipusim.Trainer, and to "
            "combine replicas yourself use ipusim.pmap."
        )
        if not program.batch_axes:
            raise Error(f"No argument has a batch axis to split. {advice}")
        whole = jax.tree.leaves(
            jax.eval_shape(self.arguments.call, *self.arguments.shapes.values())
        )
        for name, part, full in zip(program.output_names, self._results, whole, strict=True):
            if not part.shape or full.shape != (part.shape[0] * self._split.parts, *part.shape[1:]):
                raise Error(f"{name}, of shape {full.shape}, has no row for each sample. {advice}")


def _guess_batch(arguments: Arguments, resident: Collection[str]) -> list[str]:
    """The leaves of the arguments whose arrays are all as long as those of the last such one."""
    lengths = {}
    for position, names in arguments.names.items():
        shapes = [arguments.shapes[name] for name in names if name not in resident]
        sizes = {x.shape[0] for x in shapes if x.shape and not _is_raw_key(x)}
        if len(sizes) == 1:
            lengths[position] = sizes.pop()
    last = next(reversed(lengths.values()), None)
    return [name for key, size in lengths.items() if size == last for name in arguments.names[key]]


def _is_raw_key(x: jax.ShapeDtypeStruct) -> bool:
    return x.shape == (2,) and x.dtype == "uint32"


def name_inputs(graph: Graph, arguments: Sequence[str], resident: Collection[str]) -> list[str]:
    """Make a traced graph a main graph. Inputs past the arguments are captured tracers."""
    names = [*arguments, *(f"captured/{n}" for n in range(len(graph.inputs) - len(arguments)))]
    for tensor, name in zip(graph.inputs, names, strict=True):
        tensor.name, tensor.kind = name, Kind.VARIABLE if name in resident else Kind.STREAM
    distinguish_names(graph)
    return names


def reused_buffers(graph: Graph) -> dict[Tensor, Tensor]:
    """Pairs each donated input with the first output of its type, as XLA does."""
    free: dict[Spec, list[Tensor]] = {}
    for tensor in reversed(graph.inputs):
        if tensor.kind is Kind.VARIABLE:
            free.setdefault(tensor.spec, []).append(tensor)
    return {free[y.spec].pop(): y for y in graph.outputs if free.get(y.spec)}
