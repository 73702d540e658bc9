"""Passes that tell the user of an option which finds nothing to act on."""

from dataclasses import dataclass

from ipusim.ir.graph import Op, Section, Trait
from ipusim.ir.ops.markers import Accumulate, Gradient
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.training.sums import sum_type

FOR_HALVES = ("partials", "stochastic_rounding", "half_overflow")


@dataclass(frozen=True)
class NoteIdleAccumulators(Pass):
    precedes = ("Autodiff",)

    def run(self, program: Program) -> None:
        markers: list[Op] = [op for op in program.ops() if isinstance(op, Gradient | Accumulate)]
        ops = markers or [op for op in program.ops() if op.settings.section is Section.BACKWARD]
        if all(sum_type(y.dtype) == y.dtype for op in ops for y in op.outputs):
            program.note("Option accumulator_dtype has no effect: no gradient has 16 bits.")


@dataclass(frozen=True)
class NoteIdleNumerics(Pass):
    """For the options of these names, which need float16 or FP8."""

    names: tuple[str, ...]

    def run(self, program: Program) -> None:
        narrow = [
            op
            for op in program.ops()
            if any(x.dtype.name.startswith(("float16", "float8")) for x in op.inputs + op.outputs)
        ]
        for name in self.names:
            if not narrow:
                program.note(f"Option {name} has no effect: nothing is float16 or FP8.")
            elif name == "partials" and not any(op.has(Trait.PRODUCT) for op in narrow):
                program.note("Option partials has no effect: no matmul or convolution is float16.")


@dataclass(frozen=True)
class NoteIdleSharding(Pass):
    """For a program whose batch is not serialised."""

    method: str
    context: str
    serializes_matmuls: bool

    precedes = ("SerializeMatmuls",)  # which clears the settings that it has acted on

    def run(self, program: Program) -> None:
        if self.context != "backward":
            program.note("batch_serialization_context has no effect: batch_serialization is 1.")
        if self.method == "loop" or self.serializes_matmuls:
            return
        if not any(op.settings.serialize_matmul for op in program.ops()):
            program.note("shard_method has no effect: neither batch nor matmul is serialised.")
