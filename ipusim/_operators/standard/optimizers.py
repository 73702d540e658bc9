"""The optimizer steps of ONNX's training domain."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor
from ipusim.ir.errors import Error

DOMAIN = "ai.onnx.preview.training"
Tensors = tuple[Tensor, ...]


def _for_each(update: Callable[..., Tensors], tensors: Sequence[Tensor], kinds: int) -> Tensors:
    """Inputs and outputs are listed kind by kind: all the weights, then all the gradients, ..."""
    count, rest = divmod(len(tensors), kinds)
    if rest:
        raise Error(f"it takes {kinds} tensors for each weight, and has {len(tensors)}")
    results = [update(*map(jnp.asarray, tensors[index::count])) for index in range(count)]
    return tuple(tensor for kind in zip(*results, strict=True) for tensor in kind)


@operator("Adagrad", domain=DOMAIN)
def adagrad(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Tensors:
    def update(x: Tensor, gradient: Tensor, squares: Tensor) -> Tensors:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        decayed = rate / (1 + step.astype(x.dtype) * decay_factor)
        return x - decayed * gradient / (jnp.sqrt(squares) + epsilon), squares

    return _for_each(update, tensors, 3)


@operator("Momentum", domain=DOMAIN)
def momentum(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> Tensors:
    def update(x: Tensor, gradient: Tensor, velocity: Tensor) -> Tensors:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + jnp.where(step > 0, beta, 1) * gradient
        direction = {"standard": velocity, "nesterov": gradient + alpha * velocity}[mode]
        return x - rate * direction, velocity

    return _for_each(update, tensors, 3)


@operator("Adam", domain=DOMAIN)
def adam(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Tensors:
    def update(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> Tensors:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        t = jnp.maximum(step, 1).astype(x.dtype)
        corrected = jnp.where(step > 0, rate * jnp.sqrt(1 - beta**t) / (1 - alpha**t), rate)
        x = x - corrected * mean / (jnp.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _for_each(update, tensors, 4)
