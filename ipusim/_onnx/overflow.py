"""Tests, at run time, that a 64-bit integer result fits the 32 bits that it was computed in."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from ipusim._onnx.node import Node
from ipusim._onnx.protos import attributes_of
from ipusim._onnx.values import Tensor, Value, is_integer, narrow

PROBLEM = "a 64-bit result does not survive narrowing to the IPU's 32-bit integers"

_ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Pow", "Neg", "Abs", "MatMul", "Gemm", "Einsum", "CumSum", "CumProd"}
    | {"ReduceSum", "ReduceProd", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
)


def require_no_overflow(
    node: Node, operands: Sequence[Value], result: Value, in_floats: Callable[[], Tensor]
) -> None:
    """`in_floats` runs the operator again on float32 operands, which cannot wrap round."""
    op_type = node.proto.op_type
    if op_type not in (*_ARITHMETIC, "BitShift", "BitwiseNot") or not is_integer(result.dtype):
        return
    if node.evaluator.declared_types.of(result) == result.dtype or not node.can_require(result):
        return
    if op_type == "BitShift":
        x, shift = narrow(list(operands))
        if attributes_of(node.proto)["direction"] == "LEFT":
            node.require(jnp.right_shift(result, shift) == x, PROBLEM)
    elif op_type == "BitwiseNot":
        node.require(np.array(result.dtype.kind == "i"), PROBLEM)
    else:
        exact = in_floats()
        # Wrapping moves a sum by 2**32, which a mean or a root then shrinks.
        slack = 2.0**30 if op_type not in ("ReduceMean", "ReduceL2") else 2 + jnp.abs(exact) / 100
        node.require(jnp.abs(exact - result.astype(np.float32)) < slack, PROBLEM)
