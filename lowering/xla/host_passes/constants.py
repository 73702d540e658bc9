"""Has constant weights stored in the form in which XLA reads them, or it would rearrange them in
every run."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ipusim.ir.editing import Emitter, rewrite, unshared
from ipusim.ir.graph import Graph, Kind, Op, Shape, Tensor
from ipusim.ir.ops.compute import Conv, Matmul
from ipusim.ir.ops.control import Loop
from ipusim.ir.ops.movement import Transpose
from ipusim.ir.passes import Pass
from ipusim.ir.ports import Port, Role
from ipusim.ir.program import Program
from ipusim.lowering.xla import winograd


class Layout(NamedTuple):
    """How a value lies on the device, as its port says."""

    order: Shape | None = None
    winograd: bool = False

    @staticmethod
    def of(port: Port) -> "Layout":
        return Layout(port.stored_as, port.winograd)

    def stored(self, x: Any) -> Any:
        x = x.transpose(self.order) if self.order else x
        return winograd.transformed(x) if self.winograd else x

    def restored(self, x: np.ndarray) -> np.ndarray:
        assert not self.winograd
        return x.transpose(np.argsort(self.order)) if self.order else x


@dataclass(frozen=True)
class StoreConstants(Pass):
    """Gives a `Layout` to each constant input that one op alone reads, in another form."""

    may_round_otherwise: bool = False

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
        for x, layout in _lay_out(graph, constants, self.may_round_otherwise).items():
            port = Port(Role.CONSTANT, stored_as=layout.order, winograd=layout.winograd)
            program.ports[x.name] = port


def _lay_out(graph: Graph, inputs: Collection[Tensor], may_round: bool) -> dict[Tensor, Layout]:
    """Rearranges those of the inputs whose reader would."""
    reads, layouts = graph.reads(), {}
    private = {x for x in inputs if reads[x] == 1}

    def store(x: Tensor, order: Shape | None, is_transformed: bool = False) -> None:
        shape = tuple(x.shape[axis] for axis in order or range(x.rank))
        x.shape = (winograd.SPAN, winograd.SPAN, *shape[2:]) if is_transformed else shape
        layouts[x] = Layout(order, is_transformed)
        private.remove(x)

    def rule(e: Emitter, op: Op) -> list[Tensor] | None:
        if private.isdisjoint(op.inputs):
            return None
        if isinstance(op, Transpose):
            store(op.inputs[0], op.permutation)
            return op.inputs
        if isinstance(op, Conv) and op.inputs[1] in private:
            filters, depth, *kernel = op.rhs_spec
            is_transformed = may_round and winograd.pays_off(op)
            store(op.inputs[1], (*kernel, depth, filters), is_transformed)
            if is_transformed:
                return [_by_winograd(e, op)]
            op.rhs_spec = (len(kernel) + 1, len(kernel), *range(len(kernel)))
        elif isinstance(op, Matmul) and op.inputs[1] in private:
            if op.inputs[1].rank == 2 and (op.contract[1], op.batch[1]) == ((1,), ()):
                store(op.inputs[1], (1, 0))
                op.contract = (op.contract[0], (0,))
        elif isinstance(op, Loop) and op.condition is None:
            op.body = unshared(op.body)
            given = op.bindings
            captured = [x for x in op.parameters.captured if given[x] in private]
            for x, layout in _lay_out(op.body, captured, may_round).items():
                store(given[x], *layout)
        return None

    rewrite(graph, rule)
    return layouts


def _by_winograd(e: Emitter, op: Conv) -> Tensor:
    batch, channel, *field = op.lhs_spec
    x = e.op("transpose", op.inputs[0], permutation=(batch, *field, channel))
    y = e.op("winograd", x, op.inputs[1], padding=op.padding)
    batch, channel, *field = op.out_spec
    return e.op("transpose", y, permutation=tuple(np.argsort((batch, *field, channel)).tolist()))
