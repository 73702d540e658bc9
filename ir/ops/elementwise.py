"""Elementwise ops. Each has the name and the meaning of its `jax.lax` function."""

import numpy as np

from ipusim.ir.graph import Shape, Spec
from ipusim.ir.ops.registry import Family, define, require

UNARY = (
    *("neg", "abs", "sign", "floor", "ceil", "not", "square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
BINARY = (
    *("add", "sub", "mul", "div", "rem", "max", "min", "atan2", "and", "or", "xor"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_BOOL = np.dtype(bool)


def broadcast_shape(*operands: Spec) -> Shape:
    shapes = {operand.shape for operand in operands if operand.shape}
    if len(shapes) <= 1:
        return next(iter(shapes), ())
    require(len(set(map(len, shapes))) == 1, "operands must be scalars or of one rank")
    return tuple(np.broadcast_shapes(*shapes))


def _alike(*operands: Spec) -> Spec:
    dtype = operands[0].dtype
    require(all(x.dtype == dtype for x in operands), "operands must have one type; cast first")
    return Spec(broadcast_shape(*operands), dtype)


for _kind in UNARY:
    define(_kind, Family.ELEMENTWISE)(lambda x: x)
for _kind in BINARY:
    define(_kind, Family.ELEMENTWISE)(lambda x, y: _alike(x, y))
for _kind in COMPARISONS:
    define(_kind, Family.ELEMENTWISE)(lambda x, y: Spec(_alike(x, y).shape, _BOOL))


@define("is_finite", Family.ELEMENTWISE)
def _is_finite(x: Spec) -> Spec:
    return Spec(x.shape, _BOOL)


@define("round", Family.ELEMENTWISE)
def _round(x: Spec, *, to_even: bool = True) -> Spec:
    return x


@define("pow", Family.ELEMENTWISE)
def _pow(base: Spec, exponent: Spec) -> Spec:
    require(exponent.dtype == base.dtype or exponent.dtype.kind in "iu", "types do not match")
    return Spec(broadcast_shape(base, exponent), base.dtype)


@define("integer_pow", Family.ELEMENTWISE)
def _integer_pow(x: Spec, *, exponent: int) -> Spec:
    return x


@define("select", Family.ELEMENTWISE)
def _select(which: Spec, *cases: Spec) -> Spec:
    """`cases[which]`, so the case for False comes first."""
    require(which.dtype.kind in "biu", "the first operand must be a bool or an integer")
    return Spec(broadcast_shape(which, *cases), _alike(*cases).dtype)


@define("clamp", Family.ELEMENTWISE)
def _clamp(low: Spec, x: Spec, high: Spec) -> Spec:
    return _alike(low, x, high)


@define("cast", Family.ELEMENTWISE)
def _cast(x: Spec, *, dtype: np.dtype) -> Spec:
    return Spec(x.shape, np.dtype(dtype))
