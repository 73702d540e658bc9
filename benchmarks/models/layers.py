"""The layers that the models share, each as the shapes of its parameters and a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shaped

Tree = Any
Attend = Callable[[Array, Array, Array], Array]


def random_like(shapes: Tree, seed: int = 0) -> Tree:
    """Small random floats, and integers of 0 or 1, which suit any index, label or mask."""
    generator = np.random.default_rng(seed)

    def draw(spec: Shaped) -> Array:
        if jnp.issubdtype(spec.dtype, jnp.floating):
            return jnp.asarray(generator.normal(0, 0.1, spec.shape), spec.dtype)
        return jnp.asarray(generator.integers(0, 2, spec.shape), spec.dtype)

    return jax.tree.map(draw, shapes)


def dense_params(inputs: int, outputs: int, dtype: Any, kernel_dtype: Any = None) -> Tree:
    kernel = Shaped((inputs, outputs), kernel_dtype or dtype)
    return {"kernel": kernel, "bias": Shaped((outputs,), dtype)}


def dense(params: Tree, x: Array) -> Array:
    """The product is taken in the kernel's type, which may be narrower than that of `x`."""
    kernel = params["kernel"]
    return jnp.dot(x.astype(kernel.dtype), kernel, preferred_element_type=x.dtype) + params["bias"]


def norm_params(width: int, dtype: Any) -> Tree:
    return {"scale": Shaped((width,), dtype), "bias": Shaped((width,), dtype)}


def normalise(params: Tree, x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    """Layer normalisation or, over all axes but the last, batch normalisation."""
    centred = x - x.mean(axes, keepdims=True)
    variance = jnp.square(centred).mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * params["scale"] + params["bias"]


def attention(q: Array, k: Array, v: Array, bias: Array | None = None, dtype: Any = None) -> Array:
    """Over (batch, position, head, channel), with both products taken in `dtype` if given."""

    def product(spec: str, a: Array, b: Array) -> Array:
        a, b = (x.astype(dtype or q.dtype) for x in (a, b))
        return jnp.einsum(spec, a, b, preferred_element_type=q.dtype)

    scores = product("bqhc,bkhc->bhqk", q * q.shape[-1] ** -0.5, k)
    weights = jax.nn.softmax(scores if bias is None else scores + bias)
    return product("bhqk,bkhc->bqhc", weights, v)


def block_params(width: int, hidden: int, dtype: Any, kernel_dtype: Any = None) -> Tree:
    sizes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "up": (width, hidden),
        "down": (hidden, width),
    }
    params = {name: dense_params(*size, dtype, kernel_dtype) for name, size in sizes.items()}
    return params | {name: norm_params(width, dtype) for name in ("norm1", "norm2")}


def block(params: Tree, x: Array, heads: int, attend: Attend, *, norm_first: bool) -> Array:
    """One transformer layer."""

    @jax.named_scope("attention")
    def mix_positions(x: Array) -> Array:
        parts = jnp.split(dense(params["qkv"], x), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], heads, -1) for part in parts)
        return dense(params["out"], attend(q, k, v).reshape(x.shape))

    @jax.named_scope("mlp")
    def mix_channels(x: Array) -> Array:
        return dense(params["down"], jax.nn.gelu(dense(params["up"], x)))

    for norm, layer in ((params["norm1"], mix_positions), (params["norm2"], mix_channels)):
        x = x + layer(normalise(norm, x)) if norm_first else normalise(norm, x + layer(x))
    return x


def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)
    return -chosen.astype(jnp.float32).mean()
