"""The golden programs. Each is a function without arguments that returns a `Result`."""

from tests.golden.programs import (
    costs,
    via_builder,
    via_jit,
    via_onnx,
    via_popart,
    via_popxl,
    via_trainer,
)

PROGRAMS = {
    program.__name__: program
    for module in (costs, via_builder, via_jit, via_onnx, via_popart, via_popxl, via_trainer)
    for program in module.PROGRAMS
}
