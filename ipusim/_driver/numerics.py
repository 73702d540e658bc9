"""What lies behind the options on updates and arithmetic."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ipusim._options import Options
from ipusim.ir.editing import clone_program
from ipusim.ir.errors import IpusimWarning
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.checks import FAULT_OUTPUT, add_checks
from ipusim.ir.transforms.fp8_support import RequireFp8
from ipusim.ir.transforms.merge_updates import MergeUpdates
from ipusim.ir.transforms.narrowing import Narrow
from ipusim.ir.transforms.rounding import RoundResults, SeedRounding
from ipusim.ir.transforms.vectorise_indices import VectoriseIndices
from ipusim.ir.verifier import verify
from ipusim.lowering.tiles.op_plan import Choices
from ipusim.lowering.tiles.targets import Target
from ipusim.lowering.xla.execute import Results
from ipusim.lowering.xla.numerics.faults import Checked, Fault, unwrap
from ipusim.lowering.xla.numerics.partials import HalfPartials


def before_autodiff(options: Options, target: Target) -> list[Pass]:
    narrowing = [Narrow()] if options.numerics == "ipu" else []
    return [RequireFp8(target.name, target.fp8), *narrowing, VectoriseIndices()]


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
    choices = Choices(
        partials=options.partials, available_memory_proportion=options.available_memory_proportion
    )
    # A check has to see an overflow, which saturating partials would hide.
    in_partials = "inf" if options.floating_point_checks else overflow
    partials = HalfPartials(target, choices, in_partials, tiled=options.execution == "tiled")
    asked = _asks_for_half_partials(program, options)
    if on_host and not options.stochastic_rounding:
        return [partials] if asked and not partials.tiled else []
    results = RoundResults(overflow, options.stochastic_rounding)
    return [partials, results, SeedRounding(options.seed)]


def _asks_for_half_partials(program: Program, options: Options) -> bool:
    """Whether a float16 product does. Warns if only wider ones do, which cannot have them."""
    operands = {
        op.inputs[0].dtype
        for op in program.ops()
        if op.kind in ("matmul", "conv") and (op.settings.partials or options.partials) == "float16"
    }
    if operands and all(dtype.itemsize > 2 for dtype in operands):
        message = "Half partials have no effect: no matmul or convolution has float16 operands."
        warnings.warn(message, IpusimWarning, stacklevel=2)
    return np.dtype(np.float16) in operands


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
