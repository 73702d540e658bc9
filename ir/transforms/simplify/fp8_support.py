"""Refuses FP8 arithmetic on a target that has none."""

from dataclasses import dataclass

from ipusim.ir.errors import Error
from ipusim.ir.graph import Trait
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program


@dataclass(frozen=True)
class RequireFp8(Pass):
    """Any target can store and cast FP8, but only some can multiply it."""

    target: str
    supported: bool

    def run(self, program: Program) -> None:
        if self.supported:
            return
        for op in program.ops():
            if op.has(Trait.PRODUCT) and any(
                tensor.dtype.name.startswith("float8") for tensor in op.inputs
            ):
                raise Error(
                    f"{op} has FP8 operands, but target {self.target!r} has no FP8 (float8) "
                    'matrix unit. Use target="c600", or cast the operands to float16.'
                )
