"""Matrix products."""

import jax.numpy as jnp
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, widened
from ipusim.ir.errors import Error


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return jnp.matmul(a, b)


@operator("Gemm")
def gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    if b.ndim != 2 or (a.ndim != 2 and node.opset < 29):
        raise Error(f"it multiplies matrices, not shapes {a.shape} and {b.shape}")
    inner = a.ndim - 2 if transA and a.ndim > 1 else a.ndim - 1
    y = lax.dot_general(a, b, (((inner,), (1 if transB else 0,)), ((), ())))
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        y = y + jnp.broadcast_to(c if beta == 1 else jnp.multiply(c, beta), y.shape)
    return y.astype(a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return jnp.einsum(equation.replace(" ", ""), *operands).astype(operands[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return jnp.linalg.det(widened(x)).astype(x.dtype)
