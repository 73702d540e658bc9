"""Products and convolutions with their neighbours fused in, and the GELUs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from ipusim._operators.microsoft.domain import UNFUSED, microsoft
from ipusim._operators.node import Node
from ipusim._operators.standard.convolution import conv
from ipusim._operators.standard.elementwise import ACTIVATIONS, clipped, gelu, rounded_once, swish
from ipusim._operators.standard.linear import gemm
from ipusim._operators.values import Tensor
from ipusim.ir.errors import Error

_FUSED = {**ACTIVATIONS, "Clip": clipped}


def plus(x: Tensor, bias: Tensor) -> Tensor:
    return x if bias is None else jnp.add(x, bias)


def _activated(x: Tensor, activation: str, parameters: Sequence[float]) -> Tensor:
    if not activation:
        return x
    if activation not in _FUSED:
        raise Error(f"ipusim does not implement its activation {activation!r}. {UNFUSED}")
    return rounded_once(lambda wide: _FUSED[activation](wide, *parameters), x)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = jnp.matmul(_oriented(a, transBatchA, transA), _oriented(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _oriented(x: Tensor, rows_come_first: int, transposed: int) -> Tensor:
    x = jnp.moveaxis(x, 0, -2) if rows_come_first else x
    return jnp.swapaxes(x, -1, -2) if transposed and x.ndim > 1 else x


@microsoft("FusedGemm")
def fused_gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Tensor:
    # No activation has both a beta and a gamma, so their order tells them apart.
    parameters = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    if parameters and activation_alpha is None:
        raise Error("its activation has a second parameter, so it needs activation_alpha too")
    return _activated(gemm(node, a, b, c, **product), activation, parameters)


@microsoft("FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    residual: Tensor = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    y = plus(conv(x, w, bias, **geometry), residual)
    return _activated(y, activation, activation_params)


@microsoft("Gelu", "BiasGelu")
def exact_gelu(x: Tensor, bias: Tensor = None) -> Tensor:
    return rounded_once(gelu, plus(x, bias))


@microsoft("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor = None) -> Tensor:
    return rounded_once(gelu, plus(x, bias), approximate="tanh")


@microsoft("GemmFastGelu")
def matmul_fast_gelu(x: Tensor, w: Tensor, bias: Tensor = None) -> Tensor:
    return fast_gelu(jnp.matmul(x, w), bias)


@microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return rounded_once(swish, x, alpha=alpha)
