"""Random ops. A result depends on the seed tensor alone: two uint32 words."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipusim._graphcore.errors import BadValue
from ipusim._operators.standard.random import dropped
from ipusim.popxl import dtypes
from ipusim.popxl._checks import check_operands
from ipusim.popxl._kernels import compute, compute_all
from ipusim.popxl._tensor import Tensor


def _key(seed: Array) -> Array:
    return jax.random.wrap_key_data(seed.astype(np.uint32).reshape(2), impl="threefry2x32")


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`."""
    return compute("Dropout", _dropped, t, seed_tensor, shape=None, ratio=p)


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """`dropout` with a mask of `shape`, which broadcasts to `t`."""
    return compute("ShapedDropout", _dropped, t, seed_tensor, shape=tuple(shape), ratio=ratio)


def _dropped(x: Array, seed: Array, shape: Sequence[int] | None, ratio: float) -> Array:
    if not 0 <= ratio <= 1:
        raise ValueError(f"the probability {ratio} is not between 0 and 1")
    kept = jax.random.uniform(_key(seed), x.shape if shape is None else shape, np.float32) >= ratio
    return dropped(x, kept, ratio)


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _draw("RandomUniform", seed_tensor, shape, dtype, low, high - low)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _draw("RandomNormal", seed_tensor, shape, dtype, mean, std)


def _draw(
    type: str, seed: Tensor, shape: Iterable[int], dtype: Any, offset: float, scale: float
) -> Tensor:
    def kernel(
        seed: Array, normal: bool, shape: Any, to: Any, offset: float, scale: float
    ) -> Array:
        sample = jax.random.normal if normal else jax.random.uniform
        return (sample(_key(seed), shape, np.float32) * scale + offset).astype(to)

    dtype = dtypes.dtype.as_dtype(dtype)
    arguments = {"shape": tuple(shape), "to": dtype._device, "offset": offset, "scale": scale}
    normal = type == "RandomNormal"
    return compute(type, kernel, seed, normal=normal, result_dtypes=[dtype], **arguments)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """`n` new seeds. Each keeps the first word, and redraws the second."""
    check_operands("SplitRandomSeed", [seed])
    if seed.shape != (2,) or seed.dtype is not dtypes.uint32:
        raise BadValue(f"A seed has the shape (2,) and the dtype uint32, unlike {seed}.")
    return tuple(compute_all("SplitRandomSeed", _children, seed, count=n))


def _children(seed: Array, count: int) -> list[Array]:
    sources = seed + np.array([[0, child] for child in range(count)], np.uint32)
    words = jax.vmap(lambda source: jax.random.bits(_key(source), (), np.uint32))(sources)
    return [jnp.stack([seed[0], word]) for word in words]
