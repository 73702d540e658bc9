"""Random ops. They draw from Threefry, so the values are not PyTorch's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ipusim._operators.standard.random import dropped
from ipusim._torch.aten.registry import aten

Draw = Callable[[], Array]


@aten("dropout")
def dropout(x: Array, p: float, train: bool, draw: Draw) -> Array:
    return dropped(x, jax.random.bernoulli(draw(), 1 - p, x.shape), p) if train and p else x


@aten("native_dropout")
def native_dropout(x: Array, p: float, train: bool | None, draw: Draw) -> tuple[Array, Array]:
    p = 0 if train is False else p
    kept = jax.random.bernoulli(draw(), 1 - p, x.shape)
    return dropped(x, kept, p), kept


@aten("rand", "rand_like")
def rand(out: Any, draw: Draw, **_: Any) -> Array:
    return jax.random.uniform(draw(), out.shape, out.dtype)


@aten("randn", "randn_like")
def randn(out: Any, draw: Draw, **_: Any) -> Array:
    return jax.random.normal(draw(), out.shape)


@aten("uniform")
def uniform(out: Any, draw: Draw, torch_arguments: Any, **_: Any) -> Array:
    ends = torch_arguments.get("from", 0.0), torch_arguments.get("to", 1.0)
    return jax.random.uniform(draw(), out.shape, jnp.float32, *ends)


@aten("normal", "normal_functional")
def normal(out: Any, draw: Draw, mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Array:
    return jax.lax.stop_gradient(mean + std * jax.random.normal(draw(), out.shape))


@aten("randint", "randint_like")
def randint(out: Any, draw: Draw, high: int, low: int = 0, size: Any = None) -> Array:
    return jax.random.randint(draw(), out.shape, low, high)


@aten("random")
def random(out: Any, draw: Draw, torch_arguments: Any, **_: Any) -> Array:
    """With no upper end, every whole number that the type holds exactly can come."""
    is_float = jnp.issubdtype(out.dtype, jnp.floating)
    most = (
        2 ** (jnp.finfo(out.dtype).nmant + 1)
        if is_float
        else 1
        if out.dtype == bool
        else jnp.iinfo(out.dtype).max
    )
    high = min(most + 1, 2**31 - 1) if torch_arguments.get("to") is None else torch_arguments["to"]
    return jax.random.randint(draw(), out.shape, torch_arguments.get("from", 0), high)


@aten("randperm")
def randperm(x: int, draw: Draw) -> Array:
    return jax.random.permutation(draw(), x)


@aten("bernoulli")
def bernoulli(x: Array, out: Any, draw: Draw, op: Any, p: Any = None) -> Array:
    is_default = p is None and (op._schema.is_mutable or op._overloadname == "p")
    chance = 0.5 if is_default else x if p is None else p
    return jax.random.uniform(draw(), out.shape) < chance


@aten("exponential")
def exponential(out: Any, draw: Draw, lambd: float = 1.0) -> Array:
    return jax.random.exponential(draw(), out.shape) / lambd


@aten("multinomial")
def multinomial(x: Array, num_samples: int, draw: Draw, replacement: bool = False) -> Array:
    logits = jnp.log(x.astype(jnp.float32))
    if replacement:
        return jax.random.categorical(
            draw(), logits[..., None, :], shape=(*x.shape[:-1], num_samples)
        )
    return jax.lax.top_k(logits + jax.random.gumbel(draw(), x.shape), num_samples)[1]


@aten("poisson")
def poisson(x: Array, draw: Draw) -> Array:
    return jax.random.poisson(draw(), x)


@aten("rrelu")
def rrelu(
    x: Array, draw: Draw, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Array:
    slope = (
        jax.random.uniform(draw(), x.shape, x.dtype, lower, upper)
        if training
        else (lower + upper) / 2
    )
    return jnp.where(x > 0, x, x * slope)


@aten("_standard_gamma")
def gamma(x: Array, draw: Draw) -> Array:
    return jnp.maximum(jax.random.gamma(draw(), x.astype(jnp.float32)), jnp.finfo(x.dtype).tiny)


@aten("_sample_dirichlet", is_typed=False)
def dirichlet(x: Array, draw: Draw) -> Array:
    return jax.random.dirichlet(draw(), x.astype(jnp.float32)).astype(x.dtype)
