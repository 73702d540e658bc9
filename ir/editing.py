"""How passes edit graphs: emit checked ops, copy graphs, and replace ops one at a time."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ipusim.ir.errors import GraphError
from ipusim.ir.graph import (
    Graph,
    Kind,
    Op,
    Origin,
    Settings,
    Shape,
    Spec,
    Tensor,
    changed,
    constant,
)
from ipusim.ir.ops.control import Control, Parts
from ipusim.ir.ops.registry import definition, infer
from ipusim.ir.program import Program


class Emitter:
    """Appends ops to a graph, with the current settings and origin and with inferred results."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.settings = Settings()
        self.origin = Origin()

    def emit(self, kind: str, inputs: Sequence[Tensor], **attrs: Any) -> Op:
        attrs = {**definition(kind).defaults, **attrs}
        op = Op(kind, list(inputs), [], attrs, self.settings, self.origin)
        try:
            op.outputs = [Tensor(shape, dtype) for shape, dtype in infer(op)]
        except GraphError as error:
            where = f" (at {self.origin})" if str(self.origin) else ""
            raise GraphError(f"{error}{where}") from None
        self.graph.ops.append(op)
        return op

    def op(self, kind: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """Emit an op with one result, and return that."""
        return self.emit(kind, inputs, **attrs).output

    def loop(self, body: Graph, operands: Parts[Tensor], /, **attrs: Any) -> Op:
        """`attrs` may be another loop's: its body and parts give way to these."""
        attrs.update(body=body, carried=len(operands.carried), sliced=len(operands.scanned))
        return self.emit("loop", [x for part in operands for x in part], **attrs)

    @contextlib.contextmanager
    def like(self, op: Op | None = None, **changes: Any) -> Iterator[None]:
        """Emit with the settings and origin of `op`, or the current ones, after `changes`."""
        before = self.settings, self.origin
        if op is not None:
            self.settings, self.origin = op.settings, op.origin
        if changes:
            self.settings = changed(self.settings, **changes)
        try:
            yield
        finally:
            self.settings, self.origin = before

    def parameter(self, spec: Spec, name: str = "", kind: Kind = Kind.ACTIVATION) -> Tensor:
        """Add an input to the graph."""
        tensor = Tensor(spec.shape, spec.dtype, name, kind)
        self.graph.inputs.append(tensor)
        return tensor

    def parameter_like(self, x: Tensor) -> Tensor:
        self.graph.inputs.append(x.twin())
        return self.graph.inputs[-1]

    def full(self, spec: Spec, value: Any = 0) -> Tensor:
        scalar = constant(value, spec.dtype)
        return self.op("broadcast", scalar, shape=spec.shape, axes=()) if spec.shape else scalar

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else self.op("cast", x, dtype=np.dtype(dtype))

    def slice_axis(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        if (start, stop) == (0, x.shape[axis]):
            return x
        starts = with_entry((0,) * x.rank, axis, start)
        stops = with_entry(x.shape, axis, stop)
        return self.op("slice", x, starts=starts, stops=stops, steps=(1,) * x.rank)

    def copy_ops(
        self,
        originals: Iterable[Op],
        mapping: dict[Tensor, Tensor],
        adapt: Callable[[Op], None] | None = None,
    ) -> list[Op]:
        """Append copies of ops, reading operands through `mapping` and adding results to it.

        Copies have no names, share their subgraphs with the originals, and keep the constraints
        among themselves. `adapt` may change each copy's settings or origin.
        """
        copies: dict[Op, Op] = {}
        for op in originals:
            inputs, outputs = list(map(mapping.get, op.inputs, op.inputs)), []
            for y in op.outputs:
                mapping[y] = twin = Tensor(y.shape, y.dtype, purpose=y.purpose)
                outputs.append(twin)
            after = op.after and tuple(copies[each] for each in op.after if each in copies)
            copy = Op(op.kind, inputs, outputs, op.attrs.copy(), op.settings, op.origin, after)
            if adapt:
                adapt(copy)
            copies[op] = copy
        self.graph.ops.extend(copies.values())
        return list(copies.values())

    def inline(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Append a graph's ops. What they leave unset, they take from the current settings."""
        mapping = dict(zip(graph.inputs, arguments, strict=True))

        is_unset = self.settings == _UNSET and self.origin == _NO_ORIGIN

        def inherit(op: Op) -> None:
            op.settings = inherited(op.settings, self.settings)
            if op.origin == _NO_ORIGIN:
                op.origin = self.origin

        self.copy_ops(graph.ops, mapping, None if is_unset else inherit)
        return [mapping.get(tensor, tensor) for tensor in graph.outputs]


_NO_ORIGIN = Origin()
_UNSET = Settings()
_SETTING_NAMES = [field.name for field in dataclasses.fields(Settings)]


@functools.lru_cache(maxsize=4096)
def inherited(inner: Settings, outer: Settings) -> Settings:
    """`inner`, with whatever it leaves at the default taken from `outer`."""
    if outer == _UNSET or inner == outer:
        return inner
    if inner == _UNSET:
        return outer
    own = {name: getattr(inner, name) for name in _SETTING_NAMES}
    return dataclasses.replace(outer, **{k: v for k, v in own.items() if v != getattr(_UNSET, k)})


def with_entry(values: Shape, position: int, value: int) -> Shape:
    return (*values[:position], value, *values[position + 1 :])


Rule = Callable[[Emitter, Op], Sequence[Tensor] | None]


def rewrite(graph: Graph, rule: Rule) -> bool:
    """Offer each op to `rule`, in order, and say whether any was replaced.

    The rule returns None to keep the op, or else the tensors that replace its results. What it
    emits comes before the op and inherits its settings, origin and ordering constraints. The
    op's operands are already up to date, and emitted ops are not offered again.
    """
    originals, graph.ops = graph.ops, []
    emitter = Emitter(graph)
    substitutes: dict[Tensor, Tensor] = {}
    successors: dict[Op, tuple[Op, ...]] = {}
    replaced = substitutes.keys()
    for op in originals:
        if not replaced.isdisjoint(op.inputs):
            op.inputs = list(map(substitutes.get, op.inputs, op.inputs))
        if op.after:
            op.after = redirect(op.after, successors)
        emitter.settings, emitter.origin = op.settings, op.origin
        start = len(graph.ops)
        results = rule(emitter, op)
        if op.after:
            for new in graph.ops[start:]:
                new.after += op.after
        if results is None:
            graph.ops.append(op)
            continue
        emitted = graph.ops[start:]
        successors[op] = tuple(emitted) or op.after
        fresh = {tensor for new in emitted for tensor in new.outputs}
        for old, result in zip(op.outputs, results, strict=True):
            if result is not old:
                substitutes[old] = result
                if result in fresh:
                    result.name = result.name or old.name
                    result.purpose = result.purpose or old.purpose
    substitute_results(graph, substitutes)
    return bool(successors)


def redirect(after: Iterable[Op], successors: Mapping[Op, tuple[Op, ...]]) -> tuple[Op, ...]:
    """Ordering constraints, with each removed op replaced by those that stand for it."""
    return tuple(dict.fromkeys(new for op in after for new in successors.get(op, (op,))))


def substitute_results(graph: Graph, substitutes: Mapping[Tensor, Tensor]) -> None:
    graph.outputs = [substitutes.get(tensor, tensor) for tensor in graph.outputs]
    graph.updates = {v: substitutes.get(new, new) for v, new in graph.updates.items()}


def replace_input(graph: Graph, x: Tensor, kind: str) -> None:
    """Have a first op of `kind`, which takes no operands, make what was an input."""
    graph.inputs.remove(x)
    graph.ops.insert(0, Op(kind, [], [x], dict(definition(kind).defaults)))


def extract(
    name: str, body: Sequence[Op], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Graph:
    """A new graph that holds copies of `body`, from `inputs` to `outputs`."""
    emitter = Emitter(Graph(name))
    mapping = {tensor: emitter.parameter_like(tensor) for tensor in inputs}
    emitter.copy_ops(body, mapping)
    for op in body:
        for tensor in op.outputs:
            mapping[tensor].name = tensor.name
    emitter.graph.outputs = [mapping.get(tensor, tensor) for tensor in outputs]
    return emitter.graph


def free_inputs(body: Sequence[Op], outputs: Iterable[Tensor] = ()) -> list[Tensor]:
    """What a run of ops, and `outputs`, read from outside the run, apart from constants."""
    made = {tensor for op in body for tensor in op.outputs}
    read = dict.fromkeys([*(tensor for op in body for tensor in op.inputs), *outputs])
    return [tensor for tensor in read if tensor not in made and not tensor.is_constant]


def clone(graph: Graph) -> Graph:
    """A copy that shares no graph, op or tensor with the original, except constants."""
    copies: dict[Graph, Graph] = {}
    for original in graph.graphs():
        copy = extract(original.name, original.ops, original.inputs, original.results)
        for old, new in zip(original.inputs, copy.inputs, strict=True):
            new.kind, new.data = old.kind, old.data
        inputs = dict(zip(original.inputs, copy.inputs, strict=True))
        count = len(original.outputs)
        variables = [inputs[variable] for variable in original.updates]
        copy.updates = dict(zip(variables, copy.outputs[count:], strict=True))
        del copy.outputs[count:]
        # Constraints may point forwards until the graph has been sorted.
        counterparts = dict(zip(original.ops, copy.ops, strict=True))
        for op, twin in counterparts.items():
            twin.after = op.after and tuple(counterparts[earlier] for earlier in op.after)
            twin.in_place = op.in_place
            if isinstance(twin, Control):
                twin.map_subgraphs(copies.__getitem__)
        copies[original] = copy
    return copies[graph]


def unshared(graph: Graph) -> Graph:
    """A copy of a subgraph that one op may change. It shares the graphs below it."""
    return extract(graph.name, graph.ops, graph.inputs, graph.outputs)


def clone_program(program: Program) -> Program:
    twin = copy.copy(program)
    twin.main, twin.output_names = clone(program.main), list(program.output_names)
    twin.anchors, twin.ports = dict(program.anchors), dict(program.ports)
    twin.notes = list(program.notes)
    return twin
