"""Tables of rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ipusim._operators.scatter_reduce import scatter_reduce
from ipusim._operators.values import widened
from ipusim._torch.aten.reductions import norm
from ipusim._torch.aten.registry import aten

_SUM, _MEAN, _MAX = range(3)


@aten("embedding")
def embedding(
    x: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """`sparse` is only how a gradient is stored."""
    rows = jnp.take(x, indices, 0, mode="clip")
    if scale_grad_by_freq:
        counts = scatter_reduce(jnp.ones(indices.size), indices.ravel(), size=len(x))
        fixed = lax.stop_gradient(rows)
        rows = fixed + (rows - fixed) / counts[indices][..., None].astype(x.dtype)
    if padding_idx < 0:
        return rows
    return jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@aten("embedding_renorm")
def embedding_renorm(x: Array, indices: Array, max_norm: float, norm_type: float) -> Array:
    norms = norm(x, norm_type, 1)
    is_read = jnp.zeros(len(x), bool).at[indices].set(True)
    return x * jnp.where(is_read & (norms > max_norm), max_norm / (norms + 1e-7), 1)[:, None]


@aten("embedding_bag", is_typed=False)
def embedding_bag(
    x: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Array, ...]:
    """The results after the first are PyTorch's notes for its own backward pass."""
    count = len(offsets) - include_last_offset
    indices, places = indices.ravel(), jnp.arange(indices.size)
    bags = (places[:, None] >= offsets).sum(1) - 1
    if padding_idx is not None:  # a scatter drops what is out of range
        bags = jnp.where(indices == padding_idx % len(x), count, bags)
    rows = widened(embedding(x, indices, scale_grad_by_freq=scale_grad_by_freq))
    if per_sample_weights is not None:
        rows *= per_sample_weights.reshape(-1, 1)
    sizes = scatter_reduce(jnp.ones_like(bags), bags, size=count)
    if mode == _MAX and rows.size:
        # The first of equals gets the whole gradient.
        best = scatter_reduce(lax.stop_gradient(rows), bags, size=count, reduction="max")
        wins = jnp.where(rows == jnp.take(best, bags, 0, mode="clip"), places[:, None], len(rows))
        winners = scatter_reduce(wins, bags, size=count, reduction="min")
        y = jnp.where(sizes[:, None] > 0, jnp.take_along_axis(rows, winners, 0, mode="clip"), 0)
    else:
        y = scatter_reduce(rows, bags, size=count)
        y = y / jnp.maximum(sizes, 1)[:, None] if mode == _MEAN else y
    return y.astype(x.dtype), bags, sizes, sizes
