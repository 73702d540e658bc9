"""Building programs op by op, for people who prototype at the level of the IR."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ipusim.ir.dependencies import sorted_ops
from ipusim.ir.editing import Emitter, clone_program
from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import Graph, Kind, Op, Origin, Settings, Spec, Tensor, constant
from ipusim.ir.ops.elementwise import Elementwise
from ipusim.ir.ops.registry import definition
from ipusim.ir.ports import Anchor, Buffer, Port, Role
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.resolve_aliases import ResolveAliases
from ipusim.ir.verifier import verify

Operand = Tensor | np.ndarray | float  # host values become constants


class Builder:
    """Builds one graph. Each op is checked as it is added and remembers the line that made it.

    `op` adds any kind of op; the other methods are shorthands for the common ones.

    Ops give fresh values. Only `view` shares storage, and only `in_place`, `write`, `block` and
    what a call or loop `modifies` overwrite it. Every other use of that storage must come before
    or after the write, through data or by `order`.
    """

    def __init__(self, name: str = "main") -> None:
        self.graph = Graph(name)
        self.origin: Origin | None = None  # if set, what new ops remember in place of a line
        self._emitter = Emitter(self.graph)
        self._output_names: list[str] = []
        self._anchors: dict[str, Anchor] = {}
        self._ports: dict[str, Port] = {}
        self._variants: dict[tuple[int, ...], Graph] = {}

    def stream(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        batch_axis: int | None = None,
        broadcast: bool = False,
    ) -> Tensor:
        """An input that the host sends: to each replica its own, or to all a `broadcast`.

        `batch_axis` is the axis that holds its samples.
        """
        role = None if batch_axis is None else Role.BATCH
        self._ports[name] = Port(role, batch_axis, per_replica=not broadcast)
        return self._emitter.parameter(_spec(shape, dtype), name, Kind.STREAM)

    def variable(
        self, name: str, value: Any, dtype: Any = None, *, per_replica: bool = False
    ) -> Tensor:
        """A value that stays on the device between runs. `update` gives it a new one.

        Replicas must keep it equal, unless it is `per_replica`: `value` then has a row for each.
        """
        data = _narrowed(value, dtype)
        self._ports[name] = Port(per_replica=per_replica)
        spec = Spec(data.shape[1:] if per_replica else data.shape, data.dtype)
        tensor = self._emitter.parameter(spec, name, Kind.VARIABLE)
        tensor.data = data
        return tensor

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        return constant(_narrowed(value, dtype))

    def host_buffer(
        self, name: str, shape: Sequence[int], dtype: Any = "float32", slots: int = 1
    ) -> Buffer:
        """A stream that any graph may `load` from or `store` to. Each transfer moves on a slot."""
        return Buffer(name, *_spec(shape, dtype), _slot_count(slots), "host")

    def remote_buffer(
        self, name: str, shape: Sequence[int], dtype: Any = "float32", slots: int = 1
    ) -> Buffer:
        """Streaming memory of each replica, which keeps its contents between runs."""
        return Buffer(name, *_spec(shape, dtype), _slot_count(slots), "remote")

    def load(self, buffer: Buffer, slot: Tensor | int | None = None, name: str = "") -> Tensor:
        return self.op(f"{buffer.space}_load", *self._slot(buffer, slot), buffer=buffer, name=name)

    def store(self, buffer: Buffer, x: Tensor, slot: Tensor | int | None = None) -> Op:
        return self.emit(f"{buffer.space}_store", *self._slot(buffer, slot), x, buffer=buffer)

    def input(self, shape: Sequence[int], dtype: Any = "float32", name: str = "") -> Tensor:
        """An input of a subgraph."""
        return self._emitter.parameter(_spec(shape, dtype), name)

    def output(self, tensor: Tensor, name: str = "", anchor: Anchor | str = "final") -> None:
        """Return a tensor from the graph: to the caller, or from a main graph to the host."""
        name = name or tensor.name or f"output{len(self._output_names)}"
        self.graph.outputs.append(tensor)
        self._output_names.append(name)
        self._anchors[name] = anchor if isinstance(anchor, Anchor) else Anchor(anchor)

    def update(self, variable: Tensor, value: Tensor) -> None:
        """Make `value` what `variable` holds after each run."""
        self.graph.updates[variable] = value

    def emit(self, kind: str, *operands: Operand, **attrs: Any) -> Op:
        """Add an op and return it. Elementwise operands broadcast as NumPy's do."""
        self._emitter.origin = self.origin or caller_origin()
        tensors = self._tensors(operands)
        if issubclass(definition(kind), Elementwise):
            rank = max((x.rank for x in tensors), default=0)
            shapes = [x.shape and (1,) * (rank - x.rank) + x.shape for x in tensors]
            tensors = list(map(self._emitter.reshape, tensors, shapes))
        return self._emitter.emit(kind, tensors, **{k: _frozen(k, v) for k, v in attrs.items()})

    def op(self, kind: str, *operands: Operand, name: str = "", **attrs: Any) -> Tensor:
        """Add an op with one result, and return the result."""
        result = self.emit(kind, *operands, **attrs).output
        result.name = name
        return result

    def add(self, x: Operand, y: Operand, name: str = "") -> Tensor:
        return self.op("add", x, y, name=name)

    def sub(self, x: Operand, y: Operand, name: str = "") -> Tensor:
        return self.op("sub", x, y, name=name)

    def mul(self, x: Operand, y: Operand, name: str = "") -> Tensor:
        return self.op("mul", x, y, name=name)

    def div(self, x: Operand, y: Operand, name: str = "") -> Tensor:
        return self.op("div", x, y, name=name)

    def matmul(self, x: Tensor, y: Tensor, name: str = "") -> Tensor:
        """`x @ y`, for a vector or matrix `y`, or for equal batch axes on both sides."""
        batch = tuple(range(y.rank - 2))
        contract = ((x.rank - 1,), (max(y.rank - 2, 0),))
        return self.op("matmul", x, y, contract=contract, batch=(batch, batch), name=name)

    def reduce(
        self, x: Tensor, axes: Sequence[int] | None = None, op: str = "add", name: str = ""
    ) -> Tensor:
        chosen = range(x.rank) if axes is None else [a + x.rank if a < 0 else a for a in axes]
        return self.op("reduce", x, axes=sorted(chosen), op=op, name=name)

    def reshape(self, x: Tensor, shape: Sequence[int], name: str = "") -> Tensor:
        rest = x.size // max(-math.prod(shape), 1)
        return self.op("reshape", x, shape=[rest if n == -1 else n for n in shape], name=name)

    def transpose(
        self, x: Tensor, permutation: Sequence[int] | None = None, name: str = ""
    ) -> Tensor:
        order = range(x.rank)[::-1] if permutation is None else permutation
        return self.op("transpose", x, permutation=list(order), name=name)

    def view(self, kind: str, *operands: Tensor, name: str = "", **attrs: Any) -> Tensor:
        """A reshape, transpose, slice, reverse or concat that shares its operands' storage."""
        return self.op("view", *operands, body=_single_op(kind, operands, attrs), name=name)

    def in_place(self, kind: str, target: Tensor, *others: Operand, **attrs: Any) -> Tensor:
        """Add an op whose result overwrites its first operand, and return a new name for that."""
        operands = self._tensors([target, *others])
        return self.block(_single_op(kind, operands, attrs), *operands, writes={0: 0}).output

    def write(self, target: Tensor, value: Operand) -> Tensor:
        """Overwrite `target`, and return a new name for it."""
        operands = self._tensors([target, value])
        inputs = [Tensor(*x.spec) for x in operands]
        return self.block(Graph("write", inputs, inputs[1:]), *operands, writes={0: 0}).output

    def block(
        self, body: Builder | Graph, *operands: Operand, writes: Mapping[int, int] | None = None
    ) -> Op:
        """Add the ops of `body` as one step. `writes` maps the position of a result to that of
        the operand that it overwrites."""
        graph = body.graph if isinstance(body, Builder) else body
        return self.emit("block", *operands, body=graph, writes=tuple((writes or {}).items()))

    def call(
        self, body: Builder, *arguments: Operand, modifies: Sequence[int] = ()
    ) -> list[Tensor]:
        """The body works on copies. Those at the positions in `modifies` are copied back."""
        if not modifies:
            return self.emit("call", *arguments, body=body.graph).outputs
        operands, count = self._tensors(arguments), len(body.graph.outputs)
        call = _single_op("call", operands, {"body": body._returning_inputs(tuple(modifies))})
        return self.block(call, *operands, writes=dict(enumerate(modifies, count))).outputs[:count]

    def loop(
        self,
        body: Builder,
        count: int | Builder,
        carried: Sequence[Operand],
        sliced: Sequence[Operand] = (),
        whole: Sequence[Operand] = (),
        modifies: Sequence[int] = (),
    ) -> list[Tensor]:
        """Run `body` `count` times, or while the graph `count` returns True.

        The body takes the carried values, one row of each sliced value, and the whole ones. It
        returns the next carried values; further outputs are stacked over the trips. The carried
        operands at the positions in `modifies` are overwritten with their last values.
        """
        end: dict[str, Any] = (
            {"condition": count.graph} if isinstance(count, Builder) else {"count": count}
        )
        attrs = {"body": body.graph, "carried": len(carried), "sliced": len(sliced), **end}
        operands = self._tensors([*carried, *sliced, *whole])
        if not modifies:
            return self.emit("loop", *operands, **attrs).outputs
        if not all(0 <= position < len(carried) for position in modifies):
            raise GraphError(f"A loop modifies only what it carries, not {tuple(modifies)}.")
        loop = _single_op("loop", operands, attrs)
        return self.block(loop, *operands, writes={n: n for n in modifies}).outputs

    def cond(
        self, condition: Tensor, then: Builder, otherwise: Builder, *arguments: Operand
    ) -> list[Tensor]:
        return self.emit(
            "if", condition, *arguments, branches=(otherwise.graph, then.graph)
        ).outputs

    def gradients(self, loss: Tensor, wrt: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of `loss`, summed if it is no scalar, for each of any tensors."""
        return self.emit("gradient", loss, self._emitter.full(loss.spec, 1), *wrt).outputs

    def order(self, first: Op | Tensor, second: Op | Tensor) -> None:
        """Run one op before another. A tensor stands for the op that makes it."""
        self._op_of(second).after += (self._op_of(first),)

    @contextlib.contextmanager
    def settings(self, **changes: Any) -> Iterator[None]:
        """Give the ops added inside some fields of `Settings`, such as `ipu=1`."""
        names = [field.name for field in dataclasses.fields(Settings)]
        for name in changes.keys() - names:
            raise GraphError(f"Unknown setting {name!r}. {suggest(name, names)}")
        with self._emitter.like(**changes):
            yield

    def program(self, *, check_order: bool = True) -> Program:
        """A verified copy of what has been built, with this graph as the main one and with
        plain values for its views and writes.

        Without `check_order`, a write and a use that have no order run as they were added.
        """
        program = Program(self.graph, self._output_names, self._anchors, ports=dict(self._ports))
        for name, count in Counter(buffer.name for buffer in program.buffers()).items():
            if count > 1:
                raise GraphError(f"Different buffers are named {name!r}. Give each its own name.")
            program.ports[name] = dataclasses.replace(program.port(name), per_replica=True)
        for graph in program.graphs():
            graph.ops[:] = sorted_ops(graph)
        verify(program)
        program = clone_program(program)
        ResolveAliases(check_order).run(program)
        return program

    def _returning_inputs(self, positions: tuple[int, ...]) -> Graph:
        """This graph, with what some inputs hold at its end as further outputs."""
        graph = self.graph
        if not all(0 <= position < len(graph.inputs) for position in positions):
            raise GraphError(f"Graph {graph.name} has no inputs at the positions {positions}.")
        outputs = [*graph.outputs, *(graph.inputs[position] for position in positions)]
        if positions not in self._variants or self._variants[positions].outputs != outputs:
            self._variants[positions] = Graph(graph.name, graph.inputs, outputs, graph.ops)
        return self._variants[positions]

    def _slot(self, buffer: Buffer, slot: Tensor | int | None) -> list[Tensor]:
        if buffer.space == "host":
            if slot is not None:
                raise GraphError(f"{buffer.name} is a stream: it takes its slots in turn.")
            return []
        if isinstance(slot, Tensor):
            return [slot]
        if not 0 <= (slot or 0) < buffer.slots:
            raise GraphError(f"{buffer.name} has {buffer.slots} slots, and so no slot {slot}.")
        return [constant(slot or 0, np.int32)]

    def _tensors(self, operands: Sequence[Operand]) -> list[Tensor]:
        # A Python number takes the type of the last tensor, which is never a select's predicate.
        dtype = next((x.dtype for x in reversed(operands) if isinstance(x, Tensor)), None)
        return [
            x if isinstance(x, Tensor) else self.constant(x, _scalar_type(x, dtype))
            for x in operands
        ]

    def _op_of(self, value: Op | Tensor) -> Op:
        for op in reversed(self.graph.ops):
            if op is value or value in op.outputs:
                return op
        raise GraphError(f"{value!r} is not the result of an op of graph {self.graph.name}.")


def caller_origin() -> Origin:
    """The line that called into ipusim, or into Graphcore's layers on top of it."""
    frame, libraries = sys._getframe(1), ("ipusim", "popxl_addons", "contextlib")
    while frame.f_back and str(frame.f_globals.get("__name__")).split(".")[0] in libraries:
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)


def _single_op(kind: str, operands: Sequence[Tensor], attrs: dict[str, Any]) -> Graph:
    body = Builder(kind)
    body.origin = Origin()  # it takes that of the op that holds it
    inputs = [body.input(*x.spec) for x in operands]
    body.graph.outputs = list(body.emit(kind, *inputs, **attrs).outputs)
    return body.graph


def _slot_count(slots: int) -> int:
    if not isinstance(slots, int | np.integer) or slots < 1:
        raise GraphError(f"A buffer has 1 or more slots, not {slots!r}.")
    return int(slots)


def _scalar_type(value: Any, neighbour: np.dtype | None) -> np.dtype | None:
    if type(value) not in (int, float) or neighbour is None or neighbour.kind == "b":
        return None
    return None if type(value) is float and neighbour.kind in "iu" else neighbour


def _spec(shape: Sequence[int], dtype: Any) -> Spec:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise GraphError(f"A shape holds integers of 0 or more, not {tuple(shape)}.")
    return Spec(tuple(map(int, shape)), np.dtype(dtype))


def _narrowed(value: Any, dtype: Any) -> np.ndarray:
    """A copy of a host value, in 32 bits unless another type is asked for: an IPU has no more."""
    data = np.array(value, dtype)
    if dtype is None and data.dtype.itemsize == 8 and data.dtype.kind in "fiu":
        narrow = data.astype(f"{data.dtype.kind}4")
        if data.dtype.kind != "f" and not np.array_equal(narrow, data):
            raise GraphError(f"{data.max()} or {data.min()} does not fit in {narrow.dtype}.")
        return narrow
    return data


def _frozen(key: str, value: Any) -> Any:
    if key == "dtype" and value is not None:
        return np.dtype(value)
    return tuple(_frozen("", v) for v in value) if type(value) in (list, tuple) else value
