"""Hands the nodes of an `Ir` to the IR's builder, each as one op."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ipusim import ir
from ipusim._graphcore.errors import popart_exception
from ipusim.ir.graph import constant
from ipusim.ir.ops.aliases import Block
from ipusim.ir.transforms.simplify.resolve_aliases import written_inputs
from ipusim.popxl._nodes import Call, Conditional, Leaf, Node, Repeat
from ipusim.popxl._tensor import Tensor
from ipusim.popxl.graph import Graph
from ipusim.popxl.ir import Ir
from ipusim.popxl.utils import _to_device


def lower(source: Ir) -> ir.Program:
    main = _Lowering().builder(source.main_graph)
    return main.program(check_order=source._pb_ir.options.enableInplaceAmbiguityChecking)


def ipu_count(source: Ir) -> int:
    """The IPUs of one replica."""
    nodes = [node for graph in source._graphs for node in graph._nodes]
    places = (x._place for node in nodes for x in (*node.inputs, *node.outputs))
    return 1 + max((p.ipu for p in (*places, *(n.place for n in nodes)) if p), default=0)


class _Lowering:
    def __init__(self) -> None:
        self._builders: dict[Graph, ir.Builder | None] = {}

    def builder(self, graph: Graph) -> ir.Builder:
        if graph not in self._builders:
            self._builders[graph] = None
            self._builders[graph] = self._build(graph)
        if (builder := self._builders[graph]) is None:
            raise popart_exception(f"Graph {graph.name} calls itself. Use ops.repeat.")
        return builder

    def _build(self, graph: Graph) -> ir.Builder:
        b = ir.Builder(graph.name)
        values = _sources(b, graph)
        ops: dict[Node, ir.Op] = {}
        for node in graph._nodes:
            for x in (x for x in node.inputs if x not in values):
                raise popart_exception(
                    f"{node} reads {x}, which is not on the chip. Reach a remote variable with "
                    "ops.remote_load, and give the main graph its inputs with ops.host_load. "
                    "What a pipeline or repeat_graph has moved can be read only inside it."
                )
            b.origin = node.origin
            results = self._emit(b, node, [values[x] for x in node.inputs])
            op = ops[node] = b.graph.ops[-1]
            op.settings, op.after = (
                node.settings,
                tuple(ops[earlier] for earlier in node.predecessors),
            )
            if isinstance(node, Call) and isinstance(op, Block):
                op.check_order = False  # PopXL asks no order of what a call copies back
            for tensor, result in zip(node.outputs, results, strict=False):
                values[tensor], result.name = result, tensor.name
        if graph is not graph.main_graph:
            if lost := [y for y in graph._outputs if y not in values]:
                raise popart_exception(f"{graph.name} returns {lost[0]}, whose op has been moved.")
            b.graph.outputs = [values[y] for y in graph._outputs]
        return b

    def _emit(self, b: ir.Builder, node: Node, operands: list[ir.Tensor]) -> Sequence[ir.Tensor]:
        if isinstance(node, Leaf):
            if node.is_view:
                return b.emit("view", *operands, body=node.body()).outputs
            return b.block(node.body(), *operands, writes=node.writes).outputs
        if isinstance(node, Conditional):
            then, otherwise = (self._branch(node, which, operands) for which in (0, 1))
            choice = _wrapper("If", node, operands)
            condition, *rest = choice.graph.inputs
            flag = choice.op("cast", choice.reshape(condition, ()), dtype=bool)
            choice.graph.outputs = choice.cond(flag, then, otherwise, *rest)
            return b.block(choice, *operands).outputs
        assert isinstance(node, Call)
        callee = self.builder(node.callee)
        inputs = callee.graph.inputs
        operands = [*map(functools.partial(_fitted, b), operands, inputs), *operands[len(inputs) :]]
        written = sorted(written_inputs(callee.graph))
        if isinstance(node, Repeat):
            return self._repeat(b, node, operands, written)
        return b.call(callee, *operands, modifies=[n for n in written if n in node.modified])

    def _branch(self, node: Conditional, which: int, operands: list[ir.Tensor]) -> ir.Builder:
        """The IR gives both branches all the operands, and PopXL gives each its own."""
        graph = node.callees[which]
        branch = _wrapper(graph.name, node, operands[1:])
        own = [branch.graph.inputs[position - 1] for position in node.operands_of[which]]
        callee = self.builder(graph)
        own = list(map(functools.partial(_fitted, branch), own, callee.graph.inputs))
        results = branch.block(callee, *own).outputs
        branch.graph.outputs = list(map(functools.partial(_fitted, branch), results, node.outputs))
        return branch

    def _repeat(
        self, b: ir.Builder, node: Repeat, operands: list[ir.Tensor], written: list[int]
    ) -> Sequence[ir.Tensor]:
        """The loop carries the callee's outputs, then what it leaves in the inputs it writes."""
        callee, fed = self.builder(node.callee), len(node.outputs)
        kept = [n for n in written if n >= fed or n in node.modified]
        whole = [n for n in range(fed, len(operands)) if n not in written]
        order = [*range(fed), *kept, *whole]
        trip = _wrapper(node.callee.name, node, [operands[n] for n in order])
        inputs = dict(reversed(list(zip(order, trip.graph.inputs, strict=True))))
        graph = callee.graph
        outputs = [*(graph.outputs[n] for n in node.fed_back), *(graph.inputs[n] for n in kept)]
        body = dataclasses.replace(graph, outputs=outputs)
        trip.graph.outputs = trip.block(body, *(inputs[n] for n in range(len(operands)))).outputs
        carried = [operands[n] for n in order[: len(outputs)]]
        modifies = [slot for slot, n in enumerate(kept, fed) if n in node.modified]
        return b.loop(trip, node.count, carried, (), [operands[n] for n in whole], modifies)


def _fitted(b: ir.Builder, x: ir.Tensor, like: ir.Tensor | Tensor) -> ir.Tensor:
    """A copy into or out of a graph does not mind axes of length 1."""
    mine, theirs = ([size for size in each.shape if size != 1] for each in (x, like))
    return b.view("reshape", x, shape=like.shape) if x.shape != like.shape and mine == theirs else x


def _wrapper(name: str, node: Node, operands: Sequence[ir.Tensor]) -> ir.Builder:
    wrapper = ir.Builder(name)
    wrapper.origin = node.origin
    for x in operands:
        wrapper.input(*x.spec)
    return wrapper


def _sources(b: ir.Builder, graph: Graph) -> dict[Tensor, ir.Tensor]:
    """The tensors that no op makes. A session gives the variables their values."""
    values: dict[Tensor, ir.Tensor] = {
        x: constant(_to_device(x._data, x.name)) for x in graph.constants
    }
    if graph is not graph.main_graph:
        return values | {x: b.input(*x._device_spec, x.name) for x in graph._inputs}
    for variable in graph.variables:
        if (x := variable._on_chip) is not None:
            values[x] = b.variable(x.id, np.zeros((1, *x.shape), x.dtype._device), per_replica=True)
            values[x].data = None
    return values
