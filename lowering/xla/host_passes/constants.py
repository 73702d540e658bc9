"""Has constant weights stored in the order in which XLA reads them, or it would transpose them
in every run."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from ipusim.ir.editing import Emitter, rewrite, unshared
from ipusim.ir.graph import Graph, Kind, Op, Shape, Tensor
from ipusim.ir.ops.compute import Conv, Matmul
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.movement import Transpose
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Port, Role
from ipusim.ir.program import Program


@dataclass(frozen=True)
class StoreConstants(Pass):
    """Sets `Port.stored_as` for each constant input that one op alone reads, in another order."""

    follows = ("InlineCalls",)

    @staticmethod
    def pays_off(program: Program) -> bool:
        return any(
            program.port(x).role == Role.CONSTANT and x.rank > 1 for x in program.main.inputs
        )

    def run(self, program: Program) -> None:
        graph = program.main
        held = [x for x in graph.inputs if x.kind is Kind.VARIABLE and x not in graph.updates]
        constants = [x for x in held if program.port(x) == Port(Role.CONSTANT)]
        for x, order in _take_in_order(graph, constants).items():
            program.ports[x.name] = dataclasses.replace(program.port(x), stored_as=order)


def _take_in_order(graph: Graph, inputs: Collection[Tensor]) -> dict[Tensor, Shape]:
    """Transposes those of the inputs whose reader would. Returns the order of each."""
    reads, orders = graph.reads(), {}
    private = {x for x in inputs if reads[x] == 1}

    def store(x: Tensor, order: Shape) -> None:
        x.shape, orders[x] = tuple(x.shape[axis] for axis in order), order
        private.remove(x)

    def rule(_: Emitter, op: Op) -> list[Tensor] | None:
        if private.isdisjoint(op.inputs):
            return None
        if isinstance(op, Transpose):
            store(op.inputs[0], op.permutation)
            return op.inputs
        if isinstance(op, Conv) and op.inputs[1] in private:
            filters, depth, *kernel = op.rhs_spec
            store(op.inputs[1], (*kernel, depth, filters))
            op.rhs_spec = (len(kernel) + 1, len(kernel), *range(len(kernel)))
        elif isinstance(op, Matmul) and op.inputs[1] in private:
            if op.inputs[1].rank == 2 and (op.contract[1], op.batch[1]) == ((1,), ()):
                store(op.inputs[1], (1, 0))
                op.contract = (op.contract[0], (0,))
        elif isinstance(op, Loop) and op.condition is None:
            op.body = unshared(op.body)
            given = op.bindings
            captured = [x for x in op.parameters.captured if given[x] in private]
            for x, order in _take_in_order(op.body, captured).items():
                store(given[x], order)
        return None

    rewrite(graph, rule)
    return orders
