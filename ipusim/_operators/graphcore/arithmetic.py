"""Elementwise operators, and those that only pass a value on."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.graphcore.domain import graphcore
from ipusim._operators.node import Node
from ipusim._operators.standard.elementwise import gelu, swish
from ipusim._operators.values import Tensor, is_integer, widened
from ipusim.ir.errors import Error


def _register_float(op_type: str, function: Callable[..., Tensor]) -> None:
    @graphcore(op_type)
    def apply(node: Node, *operands: Tensor) -> Tensor:
        return function(*(jnp.asarray(widened(x)) for x in operands)).astype(operands[0].dtype)


def _register_bitwise(op_type: str, function: Callable[..., Tensor]) -> None:
    @graphcore(op_type)
    def apply(node: Node, *operands: Tensor) -> Tensor:
        types = {str(x.dtype) for x in operands}
        if len(types) > 1 or not is_integer(operands[0].dtype):
            raise Error(f"it takes integers of one type, not {' and '.join(sorted(types))}")
        return function(*operands)


_FLOAT: dict[str, Callable[..., Tensor]] = {
    "Atan2": jnp.arctan2,
    "Expm1": jnp.expm1,
    "Fmod": jnp.fmod,
    "Gelu": functools.partial(gelu, approximate="tanh"),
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
for _entry in _FLOAT.items():
    _register_float(*_entry)
for _entry in _BITWISE.items():
    _register_bitwise(*_entry)


@graphcore("Scale", folds=True)
def scale(node: Node, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return node.xp.multiply(widened(x), scale).astype(x.dtype)


@graphcore("ScaledAdd")
def scaled_add(
    node: Node, x: Tensor, y: Tensor, scale0: Tensor = 1.0, scale1: Tensor = 1.0
) -> Tensor:
    return (jnp.multiply(widened(x), scale0) + jnp.multiply(widened(y), scale1)).astype(x.dtype)


@graphcore("IncrementMod")
def increment_mod(node: Node, x: Tensor, *, increment: float, modulus: float) -> Tensor:
    step, limit = (np.array(each).astype(x.dtype) for each in (increment, modulus))
    return jnp.fmod(x + step, limit)


@graphcore("Nop", narrows=False)
@graphcore("TensorRemap", narrows=False)
def pass_on(node: Node, x: Tensor, like: Tensor = None, *, remap_type: int = 0) -> Tensor:
    return x


@graphcore("Detach")
def detach(node: Node, x: Tensor) -> Tensor:
    return lax.stop_gradient(x)


@graphcore("CopyVarUpdate")
def copy_to_variable(node: Node, variable: Tensor, value: Tensor) -> Tensor:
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
