"""Tests, at run time, that a 64-bit integer result fits the 32 bits that it was computed in."""

from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np

from ipusim._operators.node import Node
from ipusim._operators.protos import attributes_of
from ipusim._operators.values import Tensor, Value, is_integer, narrow, on_host

PROBLEM = "a 64-bit result does not survive narrowing to the IPU's 32-bit integers"

_ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Pow", "Neg", "Abs", "MatMul", "Gemm", "Einsum", "CumSum", "CumProd"}
    | {"ReduceSum", "ReduceProd", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
    | {"PRelu"}
)
_SCATTERS = frozenset({"ScatterElements", "ScatterND"})
_WITH_OWN_RULE = frozenset({"BitShift", "BitwiseNot", "Div", "ReduceMax", "ReduceMin"})
_MAY_OVERFLOW = _ARITHMETIC | _SCATTERS | _WITH_OWN_RULE


def require_no_overflow(
    node: Node,
    operands: Sequence[Value],
    result: Value,
    in_floats: Callable[[Collection[int]], Tensor],
) -> None:
    """`in_floats` runs the operator again in float32, which cannot wrap round.

    It is told which operands are indices, and so stay integers.
    """
    op_type = node.op_type
    if op_type not in _MAY_OVERFLOW or not is_integer(result.dtype):
        return
    if node.evaluator.declared_types.of(result) == result.dtype or not node.can_require(result):
        return
    if op_type == "BitShift":
        x, shift = narrow(list(operands))
        if attributes_of(node.proto)["direction"] == "LEFT":
            node.require(jnp.right_shift(result, shift) == x, PROBLEM)
    elif op_type == "BitwiseNot":
        node.require(np.array(result.dtype.kind == "i"), PROBLEM)
    elif op_type == "Div":
        a, b = narrow(list(operands))
        if result.dtype.kind == "i" and (not on_host(b) or (b == -1).any()):
            node.require((a != np.iinfo(result.dtype).min) | (b != -1), PROBLEM)
    elif op_type in ("ReduceMax", "ReduceMin"):
        # Of no elements, these are the extremes of the 64-bit type.
        is_zero = op_type == "ReduceMax" and result.dtype.kind == "u"
        node.require(np.array(operands[0].size > 0 or result.size == 0 or is_zero), PROBLEM)
    elif op_type in _ARITHMETIC or attributes_of(node.proto).get("reduction") in ("add", "mul"):
        exact = in_floats([1] if op_type in _SCATTERS else [])
        # Wrapping moves a sum by 2**32, which a mean or a root then shrinks.
        slack = 2.0**30 if op_type not in ("ReduceMean", "ReduceL2") else 2 + jnp.abs(exact) / 100
        node.require(jnp.abs(exact - result.astype(np.float32)) < slack, PROBLEM)
