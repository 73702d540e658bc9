"""Elementwise ops. Operands broadcast as NumPy's do, and their dtypes must be equal."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim._graphcore.errors import BadType, BadValue
from ipusim._operators.graphcore import arithmetic, readings
from ipusim._operators.standard import elementwise
from ipusim.popxl import dtypes
from ipusim.popxl._checks import check_one_dtype, check_operands
from ipusim.popxl._kernels import compute, overwrite
from ipusim.popxl._tensor import Tensor, as_tensor

Scalar = float | Tensor


def _alike(type: str, function: Callable[..., Array], *operands: Tensor) -> Tensor:
    check_one_dtype(type, *operands)
    return compute(type, function, *operands)


def _binary(type: str, function: Callable[..., Array]) -> Callable[[Tensor, Tensor], Tensor]:
    def op(lhs: Tensor, rhs: Tensor) -> Tensor:
        return _alike(type, function, lhs, rhs)

    op.__name__ = op.__qualname__ = type.lower()
    return op


add = _binary("Add", jnp.add)
sub = _binary("Sub", jnp.subtract)
mul = _binary("Mul", jnp.multiply)
div = _binary("Div", lambda x, y: lax.div(*jnp.broadcast_arrays(x, y)))  # integers round to zero
fmod = _binary("Fmod", jnp.fmod)  # the remainder, with the sign of `lhs`
equal = _binary("Equal", jnp.equal)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    check_one_dtype("Add", lhs, rhs)
    return overwrite("AddLhsInplace", jnp.add, lhs, rhs)


def pow(t: Tensor, e: Any) -> Tensor:
    """The exponent may be a host value, and of another dtype."""
    check_operands("Pow", [t])
    return compute("Pow", elementwise.power, t, as_tensor(e))


def maximum(*ts: Tensor) -> Tensor:
    if not ts:
        raise BadValue("maximum needs at least one tensor.")
    return _alike("Max", lambda *xs: readings.largest(*xs), *ts)


def greater(input: Tensor, other: Tensor) -> Tensor:
    return _alike("Greater", jnp.greater, input, other)


def _as_bools(*operands: Tensor) -> list[Tensor]:
    return [cast_if_needed(x, dtypes.bool) for x in operands]


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    return compute("And", jnp.logical_and, *_as_bools(lhs, rhs))


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    return compute("Or", jnp.logical_or, *_as_bools(lhs, rhs))


def logical_not(t: Tensor) -> Tensor:
    return compute("Not", jnp.logical_not, *_as_bools(t))


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    check_one_dtype("Where", lhs, rhs)
    return compute("Where", jnp.where, *_as_bools(condition), lhs, rhs)


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    data_type = dtypes.dtype.as_dtype(data_type)
    if data_type._is_float8:
        raise BadType(f"cast cannot make {data_type}. Use ops.pow2scale_cast_to_fp8.")
    to = data_type._device
    name = f"{t.name}_{data_type.name}"
    return compute(
        "Cast", lambda x, to: x.astype(to), t, to=to, result_dtypes=[data_type], result_name=name
    )


def cast_if_needed(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    check_operands("Cast", [t])
    return t if t.dtype is data_type else cast(t, data_type)


def _unary(type: str, function: Callable[[Array], Array]) -> Callable[[Tensor], Tensor]:
    """An op that keeps its operand's dtype. One whose type ends in Inplace overwrites it."""

    def typed(x: Array) -> Array:
        return function(x).astype(x.dtype)

    def op(t: Tensor) -> Tensor:
        return (overwrite if type.endswith("Inplace") else compute)(type, typed, t)

    op.__name__ = op.__qualname__ = type.lower().replace("inplace", "_")
    return op


def _in_float32(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Halves are rounded once, at the end."""
    return lambda x: function(x.astype(np.float32))


_gelu = _in_float32(arithmetic.tanh_gelu)
_geluerf = _in_float32(elementwise.gelu)
_swish = _in_float32(elementwise.swish)

abs = _unary("Abs", readings.magnitude)
ceil = _unary("Ceil", jnp.ceil)
floor = _unary("Floor", jnp.floor)
sign = _unary("Sign", readings.sign)
negate = _unary("Neg", jnp.negative)
sqrt = _unary("Sqrt", jnp.sqrt)
exp, exp_ = _unary("Exp", jnp.exp), _unary("ExpInplace", jnp.exp)
log = _unary("Log", jnp.log)
log2 = _unary("Log2", _in_float32(jnp.log2))
sin = _unary("Sin", jnp.sin)
cos = _unary("Cos", jnp.cos)
tanh = _unary("Tanh", jnp.tanh)
relu, relu_ = _unary("Relu", jax.nn.relu), _unary("ReluInplace", jax.nn.relu)
swish, swish_ = _unary("Swish", _swish), _unary("SwishInplace", _swish)
gelu, gelu_ = _unary("Gelu", _gelu), _unary("GeluInplace", _gelu)
geluerf, geluerf_ = _unary("GeluErf", _geluerf), _unary("GeluErfInplace", _geluerf)


def isnan(t: Tensor) -> Tensor:
    return compute("IsNaN", jnp.isnan, t)


def isinf(t: Tensor) -> Tensor:
    return compute("IsInf", jnp.isinf, t)


def isfinite(t: Tensor) -> Tensor:
    return compute("IsFinite", jnp.isfinite, t)


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    return compute("Clip", _clipped, t, low=float(min), high=float(max))


def _clipped(x: Array, low: float, high: float) -> Array:
    if x.dtype.kind in "iu":
        low, high = np.clip([low, high], np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    with np.errstate(over="ignore"):
        least, most = np.array([low, high]).astype(x.dtype)
    return elementwise.clipped(x, least, most)


clamp = clip


def scaled_add(X: Tensor, Y: Tensor, a: Scalar = 1.0, b: Scalar = 1.0) -> Tensor:
    """`a*X + b*Y` in the dtype of `X`, with no broadcasting."""
    return compute("ScaledAdd", weighted_sum, X, Y, a=a, b=b)


def scaled_add_(X: Tensor, Y: Tensor, a: Scalar = 1.0, b: Scalar = 1.0) -> Tensor:
    return overwrite("ScaledAddLhsInplace", weighted_sum, X, Y, a=a, b=b)


def weighted_sum(x: Array, y: Array, a: Any = 1, b: Any = 1) -> Array:
    return arithmetic.scaled_add(x, shaped_like(y, x), a, b)


def shaped_like(y: Array, x: Array) -> Array:
    if y.squeeze().shape != x.squeeze().shape:
        raise ValueError("the operands must have one shape, since this op does not broadcast")
    return y.reshape(x.shape)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """The remainder of `t + increment`."""
    return compute(
        "IncrementMod", arithmetic.increment_mod, t, increment=increment, modulus=modulus
    )


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    arguments = {"increment": increment, "modulus": modulus}
    return overwrite("IncrementModInplace", arithmetic.increment_mod, t, **arguments)
