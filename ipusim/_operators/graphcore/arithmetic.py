"""Elementwise operators, and those that only pass a value on."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.graphcore.domain import graphcore
from ipusim._operators.node import Node
from ipusim._operators.standard.elementwise import gelu, rounded_once, swish
from ipusim._operators.values import Tensor, is_integer, widened
from ipusim.ir.errors import Error

tanh_gelu = functools.partial(gelu, approximate="tanh")

_FLOAT: dict[str, Callable[..., Tensor]] = {
    "Atan2": jnp.arctan2,
    "Expm1": jnp.expm1,
    "Fmod": jnp.fmod,
    "Gelu": tanh_gelu,
    "GeluErf": gelu,
    "Log1p": jnp.log1p,
    "NearbyInt": jnp.rint,
    "Remainder": jnp.remainder,
    "Round": lax.round,  # halves go away from zero
    "Swish": swish,
}
_BITWISE: dict[str, Callable[..., Tensor]] = {
    "BitwiseAnd": jnp.bitwise_and,
    "BitwiseNot": jnp.invert,
    "BitwiseOr": jnp.bitwise_or,
    "BitwiseXnor": lambda a, b: ~jnp.bitwise_xor(a, b),
    "BitwiseXor": jnp.bitwise_xor,
}


@graphcore(*_FLOAT)
def on_floats(node: Node, *operands: Tensor) -> Tensor:
    return rounded_once(_FLOAT[node.op_type], *operands)


@graphcore(*_BITWISE)
def on_bits(node: Node, *operands: Tensor) -> Tensor:
    types = {str(x.dtype) for x in operands}
    if len(types) > 1 or not is_integer(operands[0].dtype):
        raise Error(f"it takes integers of one type, not {' and '.join(sorted(types))}")
    return _BITWISE[node.op_type](*operands)


def scaled(x: Tensor, factor: Any) -> Tensor:
    """Floats are widened to float32. Integers stay exact under a whole host factor."""
    x = widened(x)
    if not isinstance(factor, int | float):
        return x * factor
    if x.dtype.kind == "i" and float(factor).is_integer() and abs(factor) < 2**31:
        factor = int(factor)
    return x if factor == 1 else x * factor


@graphcore("Scale", folds=True)
def scale(node: Node, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return node.xp.multiply(widened(x), scale).astype(x.dtype)


@graphcore("ScaledAdd")
def scaled_add(x: Tensor, y: Tensor, scale0: Any = 1, scale1: Any = 1) -> Tensor:
    return (scaled(jnp.asarray(x), scale0) + scaled(jnp.asarray(y), scale1)).astype(x.dtype)


@graphcore("IncrementMod")
def increment_mod(x: Tensor, *, increment: float, modulus: float) -> Tensor:
    step, limit = (np.array(each).astype(x.dtype) for each in (increment, modulus))
    return lax.rem(x + step, limit)


@graphcore("Nop", "TensorRemap", narrows=False)
def pass_on(x: Tensor, like: Tensor = None, *, remap_type: int = 0) -> Tensor:
    return x


@graphcore("Detach")
def detach(x: Tensor) -> Tensor:
    return lax.stop_gradient(x)


@graphcore("CopyVarUpdate")
def copy_to_variable(variable: Tensor, value: Tensor) -> Tensor:
    """The new value. It is the session that keeps it."""
    return lax.stop_gradient(jnp.reshape(value, variable.shape).astype(variable.dtype))


@graphcore("Init")
def init(
    node: Node,
    *,
    shape: list[int],
    data_type: int,
    init_type: int = 1,
    batch_axis: int = -1,
    tensor_type: int = 0,
) -> Tensor:
    return jnp.zeros(node.allocate(shape), node.dtype(data_type))
