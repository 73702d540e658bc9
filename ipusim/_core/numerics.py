"""What lies behind the options on updates and arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ipusim._core.options import Options, planning_choices
from ipusim.ir.editing import clone_program
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.lowering.xla.host_passes.checks import FAULT_OUTPUT, add_checks
from ipusim.ir.transforms.simplify.fp8_support import RequireFp8
from ipusim.ir.transforms.training.merge_updates import MergeUpdates
from ipusim.ir.transforms.simplify.narrowing import Narrow
from ipusim.lowering.xla.host_passes.rounding import RoundResults, SeedRounding
from ipusim.ir.transforms.simplify.vectorise_indices import VectoriseIndices
from ipusim.ir.verifier import verify
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.execute import Results
from ipusim.lowering.xla.numerics.faults import Checked, Fault, unwrap
from ipusim.lowering.xla.numerics.partials import HalfPartials

_FOR_HALVES = ("partials", "stochastic_rounding", "half_overflow")


def before_autodiff(options: Options, target: Target) -> list[Pass]:
    narrowing = [Narrow()] if options.numerics == "ipu" else []
    asked = tuple(name for name in options.changed() if name in _FOR_HALVES)
    notes = [NoteIdleOptions(asked)] if asked else []
    return [RequireFp8(target.name, target.fp8), *narrowing, *notes, VectoriseIndices()]


@dataclass(frozen=True)
class NoteIdleOptions(Pass):
    """Tells the user which of these options the program has nothing narrow enough for."""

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
            elif name == "partials" and not any(op.kind in ("matmul", "conv") for op in narrow):
                program.note("Option partials has no effect: no matmul or convolution is float16.")


def before_loops(options: Options, target: Target) -> list[Pass]:
    threshold = options.merge_updates
    if threshold == "none":
        return []
    return [MergeUpdates(threshold if isinstance(threshold, int) else None)]


class Emulated(NamedTuple):
    program: Program
    faults: tuple[str, ...] = ()


def emulate(program: Program, options: Options, target: Target) -> Emulated:
    """The prepared program with its rounding and checks written out, for XLA to run.

    They cost an IPU nothing, but here they need float32 intermediates, seeds and flags. So they go
    into a copy, and reports go on reading the original.
    """
    rounding = _rounding_passes(program, options, target)
    floats = options.floating_point_checks
    scales = options.check_fp8_scale and any(op.kind == "pow2_scale" for op in program.ops())
    if not (rounding or floats or scales):
        return Emulated(program)
    program = clone_program(program)
    for step in rounding:
        step.run(program)
    faults = add_checks(program, floats=floats, scales=scales) if floats or scales else ()
    if options.verify_passes:
        verify(program)
    return Emulated(program, faults)


def _rounding_passes(program: Program, options: Options, target: Target) -> list[Pass]:
    on_host = options.numerics == "host" and options.half_overflow == "saturate"
    overflow = "inf" if on_host else options.half_overflow
    choices = planning_choices(options)
    # A check has to see an overflow, which saturating partials would hide.
    in_partials = "inf" if options.floating_point_checks else overflow
    partials = HalfPartials(target, choices, in_partials, tiled=options.execution == "tiled")
    if on_host and not options.stochastic_rounding:
        return (
            [partials] if not partials.tiled and _asks_for_half_partials(program, options) else []
        )
    results = RoundResults(overflow, options.stochastic_rounding)
    return [partials, results, SeedRounding(options.seed)]


def _asks_for_half_partials(program: Program, options: Options) -> bool:
    return any(
        op.inputs[0].dtype == np.float16 and (op.settings.partials or options.partials) == "float16"
        for op in program.ops()
        if op.kind in ("matmul", "conv")
    )


def run(
    program: Program, options: Options, target: Target, execute: Callable[[Program], Results]
) -> Results:
    """If the program has checks, its outputs hold a `Fault` under `FAULT_OUTPUT`."""
    emulated = emulate(program, options, target)
    results = execute(emulated.program)
    if emulated.faults:
        outputs: dict[str, Any] = results.outputs
        outputs[FAULT_OUTPUT] = Fault(outputs[FAULT_OUTPUT], emulated.faults)
    return results


def guarded(call: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """`call`, raising the fault of a result that has been `checked`."""

    def guarded_call(*args: Any, **kwargs: Any) -> Any:
        returned = call(*args, **kwargs)
        return unwrap(returned) if type(returned) is Checked else returned

    return guarded_call
