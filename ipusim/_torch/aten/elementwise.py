"""Arithmetic, comparisons and activations. At a kink, the gradient is PyTorch's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from ipusim._operators.graphcore.readings import magnitude
from ipusim._operators.values import is_integer, widened
from ipusim._torch.aten.registry import aten
from ipusim._torch.aten.shapes import number_for


def _unary(function: Callable[[Array], Any], *names: str) -> None:
    aten(*names, *(f"prims.{name}" for name in names), promotes=True)(lambda x: function(x))


def _binary(function: Callable[[Any, Any], Array], *names: str) -> None:
    aten(*names, *(f"prims.{name}" for name in names), promotes=True)(
        lambda x, other: function(x, other)
    )


for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "reciprocal", "square"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite", "signbit", "logical_not"),
    "bitwise_not",
):
    _unary(getattr(jnp, _name), _name)
for _name in (
    *("atan2", "hypot", "logaddexp", "fmod", "remainder", "maximum", "minimum", "fmax", "fmin"),
    *(
        "copysign",
        "floor_divide",
        "gcd",
        "lcm",
        "nextafter",
        "logical_and",
        "logical_or",
        "logical_xor",
    ),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
):
    _binary(getattr(jnp, _name), _name)
_RENAMED: dict[str, Any] = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
}
for _name, _function in _RENAMED.items():
    _binary(_function, _name)
_unary(jnp.negative, "neg")
_unary(lambda x: x if x.dtype == bool else jnp.sign(x), "sign", "sgn")
_unary(lambda x: magnitude(x) if x.dtype.kind in "fV" else jnp.abs(x), "abs")
_unary(lax.rsqrt, "rsqrt")
_unary(special.erf, "erf")
_unary(special.erfc, "erfc")
_unary(special.erfinv, "erfinv", "erf_inv")
_unary(special.gammaln, "lgamma")
_unary(lambda x: special.i0(magnitude(x)), "i0", "bessel_i0")
_unary(special.i0e, "bessel_i0e")
_unary(special.i1, "bessel_i1")
_unary(special.i1e, "bessel_i1e")
_unary(special.ndtri, "ndtri")
_unary(jnp.frexp, "frexp")
_binary(special.gammainc, "igamma")
_binary(special.gammaincc, "igammac")
_unary(jnp.angle, "angle")
_unary(jax.nn.sigmoid, "sigmoid")
_unary(jax.nn.relu, "relu")
_unary(jax.nn.silu, "silu")
_unary(jax.nn.mish, "mish")
_unary(jax.nn.log_sigmoid, "log_sigmoid")
_unary(jax.nn.hard_sigmoid, "hardsigmoid")
_unary(jax.nn.hard_swish, "hardswish")


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


@aten("add", promotes=True)
def add(x: Array, other: Any, alpha: Any = 1) -> Array:
    return x + _scaled(other, alpha)


@aten("sub", promotes=True)
def sub(x: Array, other: Any, alpha: Any = 1) -> Array:
    return x - _scaled(other, alpha)


@aten("rsub", promotes=True)
def rsub(x: Array, other: Any, alpha: Any = 1) -> Array:
    return other - _scaled(x, alpha)


def _for_scaling(x: Array, factor: Any) -> Array:
    """PyTorch does not round a Python number to half, where this one would be lost."""
    is_extreme = isinstance(factor, int | float) and factor and not 2**-14 <= abs(factor) < 2**15
    return widened(x) if is_extreme and hasattr(x, "dtype") else x


@aten("mul", "prims.mul", promotes=True)
def mul(x: Array, other: Any) -> Array:
    return jnp.multiply(_for_scaling(x, other), other)


@aten("div", promotes=True)
def div(x: Array, other: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, other)
    if rounding_mode is None:
        return _for_scaling(x, other) / other
    if is_integer(x.dtype):
        return lax.div(*jnp.broadcast_arrays(x, jnp.asarray(other, x.dtype)))
    return jnp.trunc(x / other)


@aten("pow", promotes=True)
def power(x: Any, exponent: Any) -> Array:
    is_whole = isinstance(exponent, int | float) and float(exponent).is_integer()
    return jnp.power(x, int(exponent) if is_whole else exponent)


@aten("round", "prims.round")
def rounded(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


@aten("where", promotes=True)
def where(condition: Array, self: Any, other: Any) -> Array:
    return jnp.where(condition, self, other)


@aten("masked_fill")
def masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, jnp.asarray(number_for(value, x)).astype(x.dtype), x)


@aten("clamp", "clamp_min", "clamp_max", promotes=True)
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


@aten("hardtanh")
def hardtanh(x: Array, min_val: Any = -1, max_val: Any = 1) -> Array:
    return jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x))


@aten("leaky_relu")
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * negative_slope)


@aten("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    below = jnp.expm1(_scaled(jnp.where(x > 0, 0, x), input_scale))
    return _scaled(jnp.where(x > 0, x, _scaled(below, alpha)), scale)


@aten("softplus")
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    scaled = _scaled(x, beta)
    smooth = _scaled(jax.nn.softplus(scaled), 1 / beta)
    return smooth if threshold >= 20 else jnp.where(scaled > threshold, x, smooth)


@aten("gelu")
def gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate == "tanh")


def _over_rows(function: Callable[..., Array], x: Array, out: Any, dim: int, **_: Any) -> Array:
    x = x.astype(out.dtype)
    return function(widened(x), dim) if x.ndim else function(x[None])


aten("softmax", "_softmax")(functools.partial(_over_rows, jax.nn.softmax))
aten("log_softmax", "_log_softmax")(functools.partial(_over_rows, jax.nn.log_softmax))


@aten("digamma", "prims.digamma", promotes=True)
def digamma(x: Array) -> Array:
    """By reflection below 0, where JAX's derivative is wrong."""
    is_negative = x < 0
    turn = jnp.where(is_negative, x - jnp.round(x), 0.5)
    reflected = special.digamma(1 - jnp.where(is_negative, x, 0)) - jnp.pi / jnp.tan(jnp.pi * turn)
    y = jnp.where(is_negative, reflected, special.digamma(jnp.where(is_negative, 1, x)))
    return jnp.where(turn == 0, jnp.nan, jnp.where(x == 0, -1 / lax.stop_gradient(x), y))
