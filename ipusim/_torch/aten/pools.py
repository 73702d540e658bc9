"""Pools."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim._operators.evaluator import call_operator
from ipusim._operators.scatter_reduce import scatter_reduce
from ipusim._operators.values import widened
from ipusim._torch.aten.registry import aten
from ipusim._torch.tensors import with_gradient_of

Sizes = Sequence[int]


def _pool(kind: str, rank: int, x: Array, sizes: dict[str, Sizes], **more: Any) -> Any:
    """`rank` counts the pooled axes. The batch axis may be missing."""
    each: Any = {name: list(given) * (rank // len(given)) for name, given in sizes.items()}
    batched = x if x.ndim == rank + 2 else x[None]
    return call_operator(kind, batched, **each | {"pads": each["pads"] * 2}, **more)


def _max_pool(
    rank: int,
    x: Array,
    out: Any,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    sizes = {
        "kernel_shape": kernel_size,
        "strides": stride or kernel_size,
        "pads": padding,
        "dilations": dilation,
    }
    if not isinstance(out, tuple):
        return _pool("MaxPool", rank, x, sizes, ceil_mode=int(ceil_mode))
    y, places = _pool("MaxPool", rank, x, sizes, ceil_mode=int(ceil_mode), outputs=2)
    return y, places % math.prod(x.shape[-rank:])


def _average_pool(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    sizes = {"kernel_shape": kernel_size, "strides": stride or kernel_size, "pads": padding}
    if divisor_override is None:
        return _pool(
            "AveragePool",
            rank,
            x,
            sizes,
            ceil_mode=int(ceil_mode),
            count_include_pad=int(count_include_pad),
        )
    # A sum is the difference of the L1 pools of the two signs.
    sums = (
        _pool("LpPool", rank, jnp.where(y > 0, y, 0), sizes, ceil_mode=int(ceil_mode), p=1)
        for y in (x, -x)
    )
    return jnp.subtract(*sums) / divisor_override


def _adaptive_average_pool(rank: int, x: Array, out: Any, **_: Any) -> Array:
    if math.prod(out.shape[-rank:]) == 1:
        return widened(x).mean(tuple(range(-rank, 0)))
    for axis in range(x.ndim - rank, x.ndim):
        size, count = x.shape[axis], out.shape[axis]
        if size % count == 0:
            x = widened(x).reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            edges, places = np.arange(count + 1) * size / count, np.arange(size)[:, None]
            inside = (places >= np.floor(edges[:-1])) & (places < np.ceil(edges[1:]))
            shares = (inside / inside.sum(0)).astype(x.dtype)
            x = jnp.moveaxis(jnp.tensordot(x, shares, (axis, 0)), -1, axis)
    return x


def _adaptive_max_pool(rank: int, x: Array, out: Any, **_: Any) -> tuple[Array, Array]:
    """One axis at a time, from the last, so that the first of equals wins."""
    places = jnp.broadcast_to(
        np.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]), x.shape
    )
    for axis in reversed(range(x.ndim - rank, x.ndim)):
        size, count = x.shape[axis], out[0].shape[axis]
        starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
        windows = np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1)
        x, places = (jnp.take(y, windows, axis, mode="clip") for y in (x, places))
        best = x.argmax(axis + 1, keepdims=True)
        x, places = (
            jnp.take_along_axis(y, best, axis + 1, mode="clip").squeeze(axis + 1)
            for y in (x, places)
        )
    return x, places


def _unpool(rank: int, x: Array, indices: Array, out: Any, **_: Any) -> Array:
    """Every element has its gradient, even one that another overwrites."""
    rows, places = (y.reshape(-1, math.prod(x.shape[-rank:])) for y in (x, indices))
    spread = functools.partial(
        scatter_reduce, index=places, axis=1, size=math.prod(out.shape[-rank:])
    )
    return with_gradient_of(spread(rows), spread(lax.stop_gradient(rows), reduction="none"))


for _rank in (1, 2, 3):
    aten(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
    aten(f"max_unpool{_rank}d")(functools.partial(_unpool, _rank))
    aten(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    aten(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    aten(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(
        functools.partial(_adaptive_average_pool, _rank)
    )
