"""Arithmetic, logic and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, device_dtype, is_integer, narrow, on_host, widened
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

UNARY = {
    "Abs": "abs", "Acos": "arccos", "Acosh": "arccosh", "Asin": "arcsin", "Asinh": "arcsinh",
    "Atan": "arctan", "Atanh": "arctanh", "BitwiseNot": "invert", "Ceil": "ceil", "Cos": "cos",
    "Cosh": "cosh", "Exp": "exp", "Expm1": "expm1", "Floor": "floor", "IsNaN": "isnan",
    "Log": "log", "Log1p": "log1p", "Neg": "negative", "Not": "logical_not",
    "Reciprocal": "reciprocal", "Round": "rint", "Sign": "sign", "Sin": "sin", "Sinh": "sinh",
    "Sqrt": "sqrt", "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip

BINARY = {
    "Add": "add", "And": "logical_and", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal", "Less": "less", "LessOrEqual": "less_equal",
    "Mul": "multiply", "Or": "logical_or", "Sub": "subtract", "Xor": "logical_xor",
}  # fmt: skip


@operator(*UNARY, folds=True)
def unary(node: Node, x: Tensor) -> Tensor:
    return getattr(node.xp, UNARY[node.op_type])(x)


def _binary(*op_types: str) -> Callable[[Callable[..., Tensor]], None]:
    """Registers `function(node, a, b)` with NumPy's broadcasting, and with that of opset 6."""

    def register(function: Callable[..., Tensor]) -> None:
        @operator(*op_types, folds=True)
        def broadcasting(
            node: Node,
            a: Tensor,
            b: Tensor,
            *,
            axis: int | None = None,
            broadcast: int = 0,
            **attributes: Any,
        ) -> Tensor:
            if broadcast and axis is not None:
                b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
            _announce(node, a, b)
            return function(node, a, b, **attributes)

    return register


def _announce(node: Node, *operands: Tensor) -> None:
    node.allocate(jnp.broadcast_shapes(*(operand.shape for operand in operands)))


@_binary(*BINARY)
def binary(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return getattr(node.xp, BINARY[node.op_type])(a, b)


@_binary("Div")
def divide(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if not is_integer(a.dtype):
        return node.xp.divide(a, b)
    node.require(b != 0, "an integer is divided by zero")
    if node.xp is np:
        return (a - np.fmod(a, b)) // b  # ONNX truncates towards zero
    return lax.div(*jnp.broadcast_arrays(a, b))


@_binary("Mod")
def modulo(node: Node, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    xp = node.xp
    if fmod:
        return xp.fmod(a, b)
    remainder = xp.mod(a, b)
    return xp.copysign(remainder, b) if is_float(a.dtype) else remainder


def power(a: Tensor, b: Tensor, xp: Any = jnp) -> Tensor:
    if xp is jnp and on_host(b) and b.size == 1 and b.ndim <= a.ndim and b.item() in (2, 3, 4):
        return lax.integer_pow(a, int(b.item()))
    if is_integer(a.dtype) and is_integer(b.dtype):
        whole = xp.power(a, xp.abs(b).astype(a.dtype))
        return xp.where((b < 0) & (xp.abs(a) != 1), xp.zeros_like(whole), whole)
    if is_integer(a.dtype):
        result = xp.power(a.astype(float), b.astype(float))
        # A whole power of a whole number is whole, whatever the rounding of pow.
        return xp.where((b == xp.floor(b)) & (b >= 0), xp.rint(result), result).astype(a.dtype)
    base = widened(a)
    return xp.power(base, b.astype(base.dtype)).astype(a.dtype)


_binary("Pow")(lambda node, a, b: power(a, b, node.xp))


@_binary("BitShift")
def bit_shift(node: Node, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return {"LEFT": node.xp.left_shift, "RIGHT": node.xp.right_shift}[direction](x, y)


@operator("Where", folds=True)
def where(node: Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    _announce(node, condition, a, b)
    return node.xp.where(condition, a, b)


@operator("Sum", folds=True)
def add_all(node: Node, *operands: Tensor) -> Tensor:
    _announce(node, *operands)
    return functools.reduce(node.xp.add, operands)


@operator("Mean")
def mean(node: Node, *operands: Tensor) -> Tensor:
    return add_all(node, *operands) / jnp.asarray(len(operands), operands[0].dtype)


def _narrow_bound(node: Node, bound: Tensor, *, upper: bool) -> Tensor:
    """Exporters write "no bound" as the largest int64, which bounds no 32-bit value either."""
    if node.xp is np:
        return bound
    if on_host(bound) and bound.dtype == np.int64:
        limits = np.iinfo(device_dtype(bound.dtype))
        bound = np.asarray(bound.clip(max=limits.max) if upper else bound.clip(min=limits.min))
    return narrow(bound)


@operator("Max", "Min", folds=True, narrows=False)
def extreme(node: Node, *operands: Tensor) -> Tensor:
    _announce(node, *operands)
    is_min = node.op_type == "Min"
    if node.xp is jnp and all(map(on_host, operands)):
        bounds = narrow(list(operands))
    else:
        bounds = [_narrow_bound(node, operand, upper=is_min) for operand in operands]
    return functools.reduce(node.xp.minimum if is_min else node.xp.maximum, bounds)


def clipped(x: Tensor, low: Tensor, high: Tensor, xp: Any = jnp) -> Tensor:
    """Unlike `jnp.clip`, this passes the whole gradient to a value on a bound."""
    x = x if low is None else xp.where(x < low, low, x)
    return x if high is None else xp.where(x > high, high, x)


@operator("Clip", folds=True, narrows=False)
def clip(node: Node, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if node.xp is np else narrow(x)

    def scalar(bound: Any, upper: bool) -> Tensor:
        bound = np.array(bound) if isinstance(bound, float) else bound
        if bound is not None and is_float(bound.dtype):
            with np.errstate(over="ignore"):
                bound = bound.astype(x.dtype)
        return None if bound is None else _narrow_bound(node, bound.reshape(()), upper=upper)

    return clipped(x, scalar(min, upper=False), scalar(max, upper=True), node.xp)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = jnp.asarray(widened(x))
    return (x == -np.inf) & bool(detect_negative) | (x == np.inf) & bool(detect_positive)


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return lax.erf(x.astype("float32")).astype(x.dtype) if is_integer(x.dtype) else lax.erf(x)


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return jax.nn.relu(x)


@operator("PRelu")
def parametric_relu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    if node.opset < 7 and slope.ndim == 1 and x.ndim > 1:
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    return jnp.where(x < 0, x * jnp.broadcast_to(slope, x.shape), x)


def rounded_once(function: Callable[..., Tensor], *operands: Tensor, **attributes: Any) -> Tensor:
    """`function`, computed in at least float32, in the type of the first operand."""
    wide = (jnp.asarray(widened(x)) for x in operands)
    return function(*wide, **attributes).astype(operands[0].dtype)


def _activation(op_type: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers `function(x, **attributes)`, to be rounded once."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        operator(op_type)(lambda node, x, **attributes: rounded_once(function, x, **attributes))
        ACTIVATIONS[op_type] = function
        return function

    return register


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"Relu": jax.nn.relu, "Tanh": jnp.tanh}
"""By op type. Recurrent layers choose among them by name."""

_activation("Sigmoid")(jax.nn.sigmoid)
_activation("Softplus")(jax.nn.softplus)
_activation("Softsign")(jax.nn.soft_sign)
_activation("HardSwish")(jax.nn.hard_swish)
_activation("Mish")(jax.nn.mish)
_activation("Elu")(jax.nn.elu)
_activation("Celu")(jax.nn.celu)


@_activation("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return jax.nn.leaky_relu(x, alpha)


@_activation("Selu")
def selu(x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * jax.nn.elu(x, alpha)


@_activation("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return jnp.clip(alpha * x + beta, 0, 1)


@_activation("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return jnp.where(x > alpha, x, 0)


@_activation("Swish")
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * jax.nn.sigmoid(x if alpha == 1 else alpha * x)


@_activation("Shrink")
def shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0))


@_activation("Gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Error(f"approximate is 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        # The same function, without the cancellation in 1 + tanh.
        return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))
