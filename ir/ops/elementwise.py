"""Elementwise ops. Each has the name and the meaning of its `jax.lax` function."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ipusim.ir.axes import Axis
from ipusim.ir.graph import Op, Shape, Spec, Trait
from ipusim.ir.ops.registry import define, elementwise_axes, require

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
UFUNCS: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "square", "sqrt", "exp")},
    **{name: getattr(np, name) for name in ("log", "sin", "cos", "tanh", "add")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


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


class Elementwise(Op):
    def fold(self, *operands: Any, **_: Any) -> np.ndarray | None:
        if self.kind == "div" and operands[0].dtype.kind == "f":
            return np.divide(*operands)
        return UFUNCS[self.kind](*operands) if self.kind in UFUNCS else None

    def split_axes(self) -> Iterable[Axis]:
        return elementwise_axes(self)

    def overwritable(self) -> list[tuple[int, int]]:
        size = self.output.shape, self.output.dtype.itemsize
        return [(0, i) for i, x in enumerate(self.inputs) if (x.shape, x.dtype.itemsize) == size]


@define(("neg", "abs", "sign", "floor", "ceil"), Trait.ELEMENTWISE)  # which are exact
@define(UNARY, Trait.ELEMENTWISE, Trait.ARITHMETIC)
class Unary(Elementwise):
    def infer(self, x: Spec) -> Spec:
        return x


@define(("max", "min", "rem"), Trait.ELEMENTWISE)  # which are exact
@define(BINARY, Trait.ELEMENTWISE, Trait.ARITHMETIC)
class Binary(Elementwise):
    def infer(self, x: Spec, y: Spec) -> Spec:
        return _alike(x, y)


@define(COMPARISONS, Trait.ELEMENTWISE)
class Comparison(Elementwise):
    def infer(self, x: Spec, y: Spec) -> Spec:
        return Spec(_alike(x, y).shape, _BOOL)


@define("is_finite", Trait.ELEMENTWISE)
class IsFinite(Elementwise):
    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, _BOOL)


@define("round", Trait.ELEMENTWISE)
class Round(Unary):
    to_even: bool = True


@define("pow", Trait.ELEMENTWISE, Trait.ARITHMETIC)
class Pow(Elementwise):
    def infer(self, base: Spec, exponent: Spec) -> Spec:
        require(exponent.dtype == base.dtype or exponent.dtype.kind in "iu", "types do not match")
        return Spec(broadcast_shape(base, exponent), base.dtype)


@define("integer_pow", Trait.ELEMENTWISE, Trait.ARITHMETIC)
class IntegerPow(Unary):
    exponent: int

    def fold(self, x: np.ndarray) -> np.ndarray | None:
        return x**self.exponent if self.exponent >= 0 else None


@define("select", Trait.ELEMENTWISE)
class Select(Elementwise):
    """`cases[which]`, so the case for False comes first."""

    def infer(self, which: Spec, *cases: Spec) -> Spec:
        require(which.dtype.kind in "biu", "the first operand must be a bool or an integer")
        return Spec(broadcast_shape(which, *cases), _alike(*cases).dtype)

    def fold(self, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
        return np.choose(which.astype(int), cases, mode="clip")


@define("clamp", Trait.ELEMENTWISE)
class Clamp(Elementwise):
    def infer(self, low: Spec, x: Spec, high: Spec) -> Spec:
        return _alike(low, x, high)


@define("cast", Trait.ELEMENTWISE, Trait.ARITHMETIC)
class Cast(Elementwise):
    dtype: np.dtype

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, np.dtype(self.dtype))

    def fold(self, x: np.ndarray) -> np.ndarray | None:
        result = x.astype(self.dtype)
        # Out of range, NumPy wraps a float round where XLA saturates.
        truncates = x.dtype.kind == "f" and result.dtype.kind in "iu"
        return None if truncates and not np.array_equal(result, np.trunc(x)) else result
