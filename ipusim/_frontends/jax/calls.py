"""One signature of a JAX function, with the glue that runs its program on pytrees."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax

from ipusim._core.batches import BatchSplit
from ipusim._core.functions import Function, trace_by_rows
from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim._core.runner import Runner
from ipusim._frontends.jax.derivative import differentiable
from ipusim._tracing.arguments import Arguments
from ipusim._tracing.values import from_ir, to_ir
from ipusim.ir.graph import Graph, Kind, Spec, Tensor
from ipusim.ir.ports import Role
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.evaluate import Evaluator
from ipusim.lowering.xla.numerics.faults import checked


class TracedCall:
    """`function` is the program of one micro-batch, whose results are joined again by rows."""

    def __init__(self, arguments: Arguments, function: Function, prepared: Prepared) -> None:
        self.arguments, self.prepared, self._runner = arguments, prepared, Runner(prepared)
        self._captured = function.captured
        self._results, self._tree = jax.tree.flatten(function.results)
        self._names = [x.name for x in prepared.source.main.inputs]
        self._parts = BatchSplit.of(prepared.options).parts

    def run(self, leaves: Sequence[Any]) -> Any:
        self._runner.announce()
        values = map(self._argument, self._names, map(to_ir, (*leaves, *self._captured)))
        outputs, fault = differentiable(self._run, self._as_imported, self.prepared)(*values)
        results = [self._result(position, y) for position, y in enumerate(outputs)]
        return checked(jax.tree.unflatten(self._tree, results), fault)

    def _argument(self, name: str, x: Any) -> Any:
        return x

    def _result(self, position: int, y: Any) -> Any:
        return from_ir(y, self._results[position])

    def _run(self, *values: Any) -> tuple[list[Any], Any]:
        outputs, _, fault = self._runner.apply(dict(zip(self._names, values, strict=True)))
        return self._joined([outputs[name] for name in self.prepared.source.output_names]), fault

    def _joined(self, outputs: list[Any]) -> list[Any]:
        if self._parts == 1:
            return outputs
        pairs = zip(outputs, self.prepared.source.main.outputs, strict=True)
        return [x.reshape(self._parts * y.shape[0], *y.shape[1:]) for x, y in pairs]

    def _as_imported(self, *values: Any) -> list[Any]:
        source = self.prepared.source

        def run(*arguments: Any) -> list[Any]:
            return Evaluator().run(source.main, arguments)[: len(source.main.outputs)]

        if self._parts == 1:
            return run(*values)
        axes = [source.port(x).batch_axis for x in source.main.inputs]
        rows = [
            x if axis is None else x.reshape(self._parts, *tensor.shape)
            for x, axis, tensor in zip(values, axes, source.main.inputs, strict=True)
        ]
        return self._joined(jax.vmap(run, tuple(axes))(*rows))


def trace_call(
    arguments: Arguments,
    target: Target,
    options: Options,
    donated: Collection[str],
    batch: Collection[str] | None,
) -> TracedCall:
    """`donated` names the inputs that stay on the device, and `batch` those that hold samples."""
    split = BatchSplit.of(options)
    samples = _guess_batch(arguments, donated) if batch is None else batch
    function = trace_by_rows(
        arguments.call, arguments.shapes, arguments.title, split, donated, samples
    )
    program = function.program
    if split.parts == 1:
        program.main.updates = reused_buffers(program.main)
        program.batch_is_guessed = batch is None
    for x in program.main.inputs:
        if x.name in donated and x not in program.main.updates:
            program.ports[x.name] = dataclasses.replace(program.port(x), role=Role.WEIGHTS)

    def retrace(other: Options) -> Prepared:
        return trace_call(arguments, target, other, donated, batch).prepared

    return TracedCall(arguments, function, Prepared(program, target, options, retrace))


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


def reused_buffers(graph: Graph) -> dict[Tensor, Tensor]:
    """Pairs each donated input with the first output of its type, as XLA does."""
    free: dict[Spec, list[Tensor]] = {}
    for tensor in reversed(graph.inputs):
        if tensor.kind is Kind.VARIABLE:
            free.setdefault(tensor.spec, []).append(tensor)
    return {free[y.spec].pop(): y for y in graph.outputs if free.get(y.spec)}
