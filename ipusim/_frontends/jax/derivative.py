"""Lets JAX differentiate a function that runs a prepared program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ipusim._core.prepared import Prepared
from ipusim.ir.ops.numerics import Pow2Scale
from ipusim.ir.transforms.training.activity import has_own_derivative
from ipusim.ir.transforms.training.sums import sum_type
from ipusim.lowering.xla import compat

Run = Callable[..., tuple[list[Any], Any]]  # arrays to outputs and a fault


def differentiable(run: Run, as_imported: Callable[..., list[Any]], prepared: Prepared) -> Run:
    """`run`, with the derivative of the program as it was imported.

    Passes drop custom derivatives, and add roundings and exchanges that have none.
    """
    options, ops = prepared.options, list(prepared.source.ops())
    changes_values = any(isinstance(op, Pow2Scale) for op in ops) or bool(
        options.changed().keys() & _CHANGE_VALUES
    )
    has_rules = any(op.kind == "stop_gradient" or has_own_derivative(op) for op in ops)
    # JAX would sum a shared argument's gradient over the micro-batches in its own type.
    is_narrow = any(sum_type(x.dtype) != x.dtype for x in prepared.source.main.inputs)
    would_stall = is_narrow and options.accumulation * options.device_iterations > 1
    if not (changes_values or has_rules or would_stall):
        return run
    function = jax.custom_jvp(run)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        live = [None if isinstance(t, SymbolicZero) else t for t in tangents]
        outputs, slopes = compat.partial_jvp(as_imported, primals, live)
        fault = None
        if changes_values:
            outputs, fault = function(*map(jax.lax.stop_gradient, primals))
        no_slope = jax.tree.map(lambda x: np.zeros(x.shape, jax.dtypes.float0), fault)
        return (outputs, fault), (slopes, no_slope)

    function.defjvp(derivative, symbolic_zeros=True)
    return function


_CHANGE_VALUES = {
    "execution",
    "floating_point_checks",
    "half_overflow",
    "numerics",
    "partials",
    "passes",
    "stochastic_rounding",
}
