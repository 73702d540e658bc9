"""The record of the ops that a program adds.

A graph can change after it has been called, and a stream's slots and the replicas are settled
last. So nodes wait for a `Session`, which hands each to the IR's builder as one op.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ipusim import ir
from ipusim._graphcore.errors import Unsupported
from ipusim._graphcore.internals import ExecutionContext
from ipusim.ir.builder import caller_origin
from ipusim.ir.graph import changed
from ipusim.popxl._tensor import Place, Tensor, TensorSpec
from ipusim.popxl.context import get_current_context

if TYPE_CHECKING:
    from ipusim.popxl.context import Graph

IDS = itertools.count(100)
# These results are named after their operand. Programs sort tensors by name, to pair them.
_SUFFIXES = {
    "Reshape": "_reshaped",
    "Transpose": "_T",
    "Split": "_split_{}",
    "ReplicatedAllGather": "_all_gathered",
    "ReplicatedAllReduce": "_all_reduce",
    "ReplicatedReduceScatter": "_reduce_scattered",
    "ReplicaShardedSlice": "_sharded_slice",
    "ReplicatedSlice": "_replicated_slice",
}


class Node:
    """One op, with the settings of the `with` blocks in which it was made."""

    callees: tuple[Graph, ...] = ()
    is_erased = False

    def __init__(self, type: str, inputs: Sequence[Tensor]) -> None:
        context = get_current_context()
        if context.execution is not ExecutionContext.Normal:
            raise Unsupported(
                f"{type} cannot run in {context.execution.name}. Only a remote variable's load "
                "and store can."
            )
        self.id, self.type, self.graph = next(IDS), type, context.graph
        self.inputs, self.outputs = list(inputs), list[Tensor]()
        self.settings = context.settings
        self.origin = context.origin or changed(
            caller_origin(), module="/".join(context.name_scopes)
        )
        self.after: tuple[Node, ...] = ()

    @property
    def place(self) -> Place:
        return Place(self.settings.ipu or 0, self.settings.tile_set)

    @property
    def predecessors(self) -> tuple[Node, ...]:
        """`after`, with each erased op replaced by those that it came after."""
        found = (x.predecessors if x.is_erased else (x,) for x in self.after)
        return tuple(dict.fromkeys(itertools.chain.from_iterable(found)))

    @property
    def overwrites(self) -> bool:
        return False

    @property
    def result_name(self) -> str:
        if suffix := _SUFFIXES.get(self.type.removesuffix("Inplace")):
            return self.inputs[0].name + suffix.format(len(self.outputs))
        return re.sub("(?<=[a-z])(?=[A-Z])", "_", self.type).lower() + "_out"

    def add_result(self, spec: TensorSpec, name: str, place: Place | None = None) -> Tensor:
        self.outputs.append(Tensor._create(self.graph, spec, name))
        self.outputs[-1]._place, self.outputs[-1]._producer = place or self.place, self
        return self.outputs[-1]

    def add_to_graph(self, reads_at: Sequence[Place | None] | None = None) -> None:
        for tensor, place in zip(
            self.inputs, reads_at or itertools.repeat(self.place), strict=False
        ):
            tensor._place = tensor._place or place
        self.graph._nodes.append(self)
        self.after = get_current_context().order(self.graph, self)
        for hook in list(self.graph._hooks.values()):
            hook(self.graph._pb_graph.op_view(self))

    def __repr__(self) -> str:
        return f"{self.type} at {self.origin}"


@dataclass(frozen=True)
class GradientRequest:
    """What a leaf's gradient rule is given. The rule adds its ops to the current graph."""

    node: Leaf
    given: Sequence[Tensor | None]  # the gradient of each result
    wanted: tuple[bool, ...]  # for each operand
    value_of: Callable[[Tensor], Tensor] = field(repr=False)  # fetches a forward tensor


# Returns a gradient, or None, for each operand.
GradientRule = Callable[[GradientRequest], Sequence[Tensor | None]]


class Leaf(Node):
    """An op that calls no graph. `body` gives its ops in the IR, once a session asks for them.

    `writes` maps the position of a result to that of the operand that it overwrites.
    """

    def __init__(
        self,
        type: str,
        inputs: Sequence[Tensor],
        body: Callable[[], ir.Graph],
        gradient: GradientRule | None = None,
        writes: Mapping[int, int] | None = None,
        is_view: bool = False,
    ) -> None:
        super().__init__(type, inputs)
        self.body, self.gradient, self.writes, self.is_view = body, gradient, writes or {}, is_view

    @property
    def overwrites(self) -> bool:
        return bool(self.writes)


class Transfer(Leaf):
    """A load or a store. Those with one `merged` label share an exchange."""

    merged: int | None = None


def emitted(
    type: str, inputs: Sequence[Tensor], emit: Callable[..., Any]
) -> Callable[[], ir.Graph]:
    """The `body` of a leaf, from `emit(emitter, *operands)`, which returns its results."""

    def body() -> ir.Graph:
        e = ir.Emitter(ir.Graph(type))
        results = emit(e, *[e.parameter(x._device_spec) for x in inputs])
        e.graph.outputs = [results] if isinstance(results, ir.Tensor) else list(results)
        return e.graph

    return body


class Call(Node):
    """`modified` holds the positions of the operands that are copied back."""

    def __init__(self, type: str, callee: Graph, inputs: Sequence[Tensor]) -> None:
        super().__init__(type, inputs)
        self.callee, self.callees = callee, (callee,)
        self.modified = {n for n, x in enumerate(callee._inputs) if x in callee._by_ref_inputs}

    @property
    def overwrites(self) -> bool:
        return bool(self.modified)

    def return_also(self, output: Tensor) -> None:
        result = self.add_result(output.spec, output.name)
        result._place = output._place  # unknown, if the callee only hands an input back


class Repeat(Call):
    """Its `callees` hold the wrapper that PopXL shows as the body of a loop."""

    count: int

    @property
    def fed_back(self) -> list[int]:
        """The positions of the callee's outputs that are the next trip's first inputs."""
        wrapper = self.callees[0]
        return [wrapper._nodes[0].outputs.index(y) for y in wrapper._outputs[1:]]


class Conditional(Node):
    """The operands are the condition, those of the then branch and those of the else branch."""

    def __init__(self, branches: tuple[Graph, Graph], inputs: Sequence[Tensor]) -> None:
        super().__init__("If", inputs)
        self.callees = branches
        split = 1 + len(branches[0]._inputs)
        self.operands_of = (range(1, split), range(split, len(inputs)))
