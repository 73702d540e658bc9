"""One signature of a JAX function, with the glue that runs its program on pytrees."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ipusim._core.batches import BatchSplit
from ipusim._core.feeder import Feeder
from ipusim._core.functions import Batch, Function, trace_by_rows
from ipusim._core.options import Options
from ipusim._core.prepared import Prepared
from ipusim._frontends.jax.derivative import differentiable
from ipusim._tracing.arguments import Arguments, for_each_leaf
from ipusim._tracing.shardings import explicit_sharding, in_automatic_mode, sharding_of
from ipusim._tracing.values import from_ir, to_ir
from ipusim.ir.errors import Error
from ipusim.ir.graph import Graph, Spec, Tensor
from ipusim.ir.ports import Role
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.evaluate import Evaluator
from ipusim.lowering.xla.numerics.faults import checked


class TracedCall:
    """`function` is the program of one micro-batch, whose results are joined again by rows."""

    def __init__(self, arguments: Arguments, function: Function, prepared: Prepared) -> None:
        self.arguments, self.prepared, self._feeder = arguments, prepared, Feeder(prepared)
        self._function = function
        self._results, self._tree = jax.tree.flatten(function.results)
        self._names = [x.name for x in prepared.source.main.inputs]

    def run(self, leaves: Sequence[Any]) -> Any:
        self._feeder.announce()
        results, fault = in_automatic_mode(self._run_on, leaves, self._results)
        return checked(jax.tree.unflatten(self._tree, results), fault)

    def _run_on(self, *leaves: Any) -> tuple[list[Any], Any]:
        given = (*leaves, *self._function.captured)
        values, run = map(self._argument, self._names, map(to_ir, given)), self._run
        # JAX cannot pass a reference through a custom derivative.
        if not any(isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in given):
            run = differentiable(run, self._as_imported, self.prepared)  # type: ignore[assignment]
        outputs, fault = run(*values)
        return [self._result(position, y) for position, y in enumerate(outputs)], fault

    def _argument(self, name: str, x: Any) -> Any:
        return self._function.dealt(name, x)

    def _result(self, position: int, y: Any) -> Any:
        return from_ir(y, self._results[position])

    def _run(self, *values: Any) -> tuple[list[Any], Any]:
        outputs, _, fault = self._feeder.apply(dict(zip(self._names, values, strict=True)))
        names = self.prepared.source.output_names
        return self._function.joined([outputs[name] for name in names]), fault

    def _as_imported(self, *values: Any) -> list[Any]:
        source = self.prepared.source

        def run(*arguments: Any) -> list[Any]:
            return Evaluator().run(source.main, arguments)[: len(source.main.outputs)]

        if self._function.split.parts == 1:
            return run(*values)
        is_dealt = (
            np.ndim(x) > tensor.rank for x, tensor in zip(values, source.main.inputs, strict=True)
        )
        return self._function.joined(
            jax.vmap(run, tuple(0 if d else None for d in is_dealt))(*values)
        )


class Declared(NamedTuple):
    """What `ipusim.jit` has been told. Arguments go by the names of their leaves."""

    donated: Collection[str] = ()
    resident: Collection[str] = ()
    batch: Collection[str] | None = None
    in_shardings: Any = None
    out_shardings: Any = None


def trace_call(
    arguments: Arguments, target: Target, options: Options, declared: Declared
) -> TracedCall:
    split, shapes, batch = BatchSplit.of(options), arguments.shapes, declared.batch
    references = [name for name, x in shapes.items() if isinstance(x, jax.ref.AbstractRef)]
    if references and split.parts > 1:
        raise Error(
            f"{references[0]} is a jax.Ref, which micro-batches cannot share. Pass its value, or "
            "set replicas, accumulation and device_iterations to 1."
        )
    held = {*declared.donated, *declared.resident, *references}
    named = _guess_batch(arguments, held) if batch is None else batch
    samples = Batch({name: 0 if shapes[name].shape else None for name in named})
    if batch is None:
        others = (name for name, x in shapes.items() if x.shape and not _is_raw_key(x))
        samples = Batch(samples.axes, "batch_argnums", {x: 0 for x in others if x not in held})
    function = trace_by_rows(
        arguments.call, arguments.shapes, arguments.title, split, held, samples
    )
    program = function.program
    if split.parts == 1:
        program.main.updates = reused_buffers(program.main, declared.donated)
        program.batch_is_guessed = batch is None
    for x in program.main.inputs:
        if x.name in held and x not in program.main.updates:
            program.ports[x.name] = dataclasses.replace(program.port(x), role=Role.WEIGHTS)

    _declare_shardings(function, arguments, declared)

    def retrace(other: Options) -> Prepared:
        return trace_call(arguments, target, other, declared).prepared

    return TracedCall(arguments, function, Prepared(program, target, options, retrace))


def _declare_shardings(function: Function, arguments: Arguments, declared: Declared) -> None:
    program, main = function.program, function.program.main
    stated = arguments.per_leaf(declared.in_shardings) if declared.in_shardings is not None else {}
    for x in main.inputs:
        program.shard(
            x.name, sharding_of(stated.get(x.name), x.rank) or arguments.shardings.get(x.name)
        )
    results = jax.tree.leaves(function.results)
    outputs = for_each_leaf(declared.out_shardings, function.results, "out_shardings")
    for name, y, result, given in zip(
        program.output_names, main.outputs, results, outputs, strict=True
    ):
        program.shard(name, sharding_of(given, y.rank) or explicit_sharding(result))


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


def reused_buffers(graph: Graph, donated: Collection[str]) -> dict[Tensor, Tensor]:
    """Pairs each donated input with the first output of its type, as XLA does."""
    free: dict[Spec, list[Tensor]] = {}
    for tensor in reversed(graph.inputs):
        if tensor.name in donated:
            free.setdefault(tensor.spec, []).append(tensor)
    return {free[y.spec].pop(): y for y in graph.outputs if free.get(y.spec)}
