"""Runs a matmul as several smaller ones, which need less temporary memory."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ipusim.ir.axes import SUM, Axis
from ipusim.ir.errors import GraphError, suggest
from ipusim.ir.graph import Graph, Op, Section
from ipusim.ir.ops.compute import Matmul
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.memory.sharding.assembly import Scheme, replace_regions
from ipusim.ir.transforms.memory.sharding.cuts import cut_along
from ipusim.ir.transforms.memory.sharding.forms import Cut, Method, check_count, check_method
from ipusim.ir.transforms.training.sums import FLOAT

# As in PopART: of [m, k] @ [k, n], these are m, k and n.
MODES = ("input_channels", "reducing_dim", "output_channels")


@dataclass(frozen=True)
class SerializeMatmuls(Pass):
    """Splits the matmuls that have `Settings.serialize_matmul`, and the others as `default` says.

    Before autodiff, a matmul's two gradients come out split along the same axis as itself.
    """

    default: tuple[str, int] | None = None
    method: Method = "loop"
    gradient_sums: np.dtype = FLOAT

    precedes = ("Autodiff",)

    def __post_init__(self) -> None:
        check_method(self.method)
        if self.default is not None:
            _check(self.default, "matmul_serialization")

    def run(self, program: Program) -> None:
        indivisible: list[Op] = []
        total = 0
        for graph in program.graphs():
            total += self._serialize(graph, indivisible)
        if self.default is None or self.default[1] == 1:
            return
        if indivisible and not total:
            raise GraphError(_does_not_divide(indivisible[0], *self.default))
        if not total:
            program.note("matmul_serialization has no effect: the program has no matmul.")
        for op in indivisible:
            program.note(f"{_does_not_divide(op, *self.default)} It is left whole.")

    def _serialize(self, graph: Graph, indivisible: list[Op]) -> int:
        cuts: dict[Op, Cut] = {}
        regions = []
        for op in graph.ops:
            own = op.settings.serialize_matmul
            if not isinstance(op, Matmul) or not (request := own or self.default):
                continue
            mode, factor = _check(request, f"serialize_matmul of {op}")
            if factor == 1:
                continue
            axis = next((axis for axis, n in _candidates(op, mode) if n % factor == 0), None)
            if axis:
                op.settings = dataclasses.replace(op.settings, serialize_matmul=None)
                cuts[op] = cut_along(op, axis, 1, factor)
                scheme = Scheme(factor, self.method, "matmul_serialization", self.gradient_sums)
                regions.append(([op], scheme))
            elif op.settings.section is Section.BACKWARD:
                continue  # JAX has transposed it, so the axis that was meant is another one
            elif own:
                raise GraphError(_does_not_divide(op, mode, factor))
            else:
                indivisible.append(op)
        if regions:
            replace_regions(graph, regions, cuts)
        return len(regions)


def _check(request: object, what: str) -> tuple[str, int]:
    if not isinstance(request, tuple | list) or len(request) != 2:
        raise GraphError(f'{what} is a pair such as ("output_channels", 4), not {request!r}.')
    mode, factor = request
    if mode not in MODES:
        raise GraphError(f"{what} names no axis of a matmul: {mode!r}. {suggest(mode, MODES)}")
    check_count(factor, f"The factor of {what}")
    return mode, factor


def _candidates(op: Op, mode: str) -> list[tuple[Axis, int]]:
    """The axes that a mode stands for, with their lengths."""
    found = []
    for axis in op.split_axes():
        lhs, rhs = axis.inputs
        matches = (rhs is None, axis.output == SUM, lhs is None)[MODES.index(mode)]
        operand, place = (op.inputs[1], rhs) if lhs is None else (op.inputs[0], lhs)
        if matches and isinstance(place, int):
            found.append((axis, operand.shape[place]))
    # The innermost first: the outermost may be the batch, which has a serialisation of its own.
    return found[::-1]


def _does_not_divide(op: Op, mode: str, factor: int) -> str:
    lengths = " or ".join(str(length) for _, length in _candidates(op, mode)) or "1"
    operands = " and ".join(str(tensor.spec) for tensor in op.inputs)
    return f"A factor of {factor} does not divide the {mode} ({lengths}) of {op}, on {operands}."
