"""Gathers and scatters. Those along one axis are `ipusim.scatter_reduce`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipusim._operators.scatter_reduce import scatter_reduce
from ipusim._torch.aten.registry import aten
from ipusim.ir.editing import with_entry
from ipusim.ir.errors import Error

_REDUCTIONS = {"add": "sum", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


@aten("index", "_unsafe_index")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_key(indices)]


@aten("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    values = values.astype(x.dtype)
    given = [each for each in indices if each is not None]
    if not any(each.dtype == bool for each in given):
        places = x.at[_key(indices)]
        return places.add(values) if accumulate else places.set(values)
    rest = x.ndim - (len(indices) - 1) - given[0].ndim
    if len(given) > 1 or (values.size > 1 and values.ndim > rest) or indices[-1] is None:
        raise Error(
            "Writing rows through a mask needs a count that depends on data. Use torch.where."
        )
    mask = given[0].reshape(*given[0].shape, *[1] * rest)
    return jnp.where(mask, x + values if accumulate else values, x)


@aten("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return jnp.take(jnp.atleast_1d(x), index.ravel(), dim, mode="clip")


def _corner(x: Array, like: Array, but: int | None = None) -> Array:
    return x[tuple(slice(None if axis == but else n) for axis, n in enumerate(like.shape))]


@aten("gather")
def gather(x: Array, dim: int, index: Array) -> Array:
    x, index = jnp.atleast_1d(x, index)
    return jnp.take_along_axis(_corner(x, index, dim % x.ndim), index, dim, mode="clip")


def _compact(index: Array, axis: int, source: Any) -> Array:
    """One index a slice, if `source` is such a vector expanded."""
    others = (n for n in range(index.ndim) if n != axis)
    if all(source.stride(n) == 0 or index.shape[n] == 1 for n in others):
        return index[tuple(slice(None) if n == axis else 0 for n in range(index.ndim))]
    return index


@aten("scatter", "scatter_reduce")
def scatter(
    x: Array,
    dim: int,
    index: Array,
    torch_arguments: Any,
    src: Any = None,
    value: Any = None,
    reduce: str = "none",
    include_self: bool = True,
) -> Array:
    x, index = jnp.atleast_1d(x, index)
    src = (
        jnp.full(index.shape, value, x.dtype)
        if src is None
        else _corner(jnp.atleast_1d(src), index)
    )
    axis, source = dim % x.ndim, torch_arguments["index"]
    part = _corner(x, index, axis)
    index = _compact(index, axis, source) if source.dim() else index
    new = _reduced(part, axis, index, src.astype(x.dtype), reduce, include_self)
    return new if new.shape == x.shape else lax.dynamic_update_slice(x, new, [0] * x.ndim)


@aten("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, src: Array, torch_arguments: Any) -> Array:
    return scatter(x, dim, index, torch_arguments, src, reduce="sum")


@aten("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Any = 1) -> Array:
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@aten("index_copy", "index_reduce")
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str = "none", include_self: bool = True
) -> Array:
    x, source = jnp.atleast_1d(x, source.astype(x.dtype))
    return _reduced(x, dim % x.ndim, index.ravel(), source, reduce, include_self)


def _reduced(x: Array, axis: int, index: Array, src: Array, reduce: str, with_self: bool) -> Array:
    reduction = _REDUCTIONS.get(reduce, reduce)
    fold = functools.partial(scatter_reduce, index=index, axis=axis, size=x.shape[axis])
    if with_self and reduction in ("sum", "mul", "none"):
        return fold(src, initial=x, reduction=reduction)
    aligned = index if index.ndim > 1 else index.reshape(with_entry((1,) * x.ndim, axis, -1))
    counts = fold(jnp.ones(aligned.shape, jnp.float32))
    if reduction == "mean":
        total = fold(src, initial=x) if with_self else fold(src)
        divisor = jnp.maximum(counts + with_self, 1).astype(x.dtype)
        new = total // divisor if x.dtype.kind in "iu" else total / divisor
    elif reduction in ("max", "min"):
        new = _extreme(x, src, index, axis, reduction, with_self)
    else:
        new = fold(src, reduction=reduction)
    return new if with_self else jnp.where(counts > 0, new, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _extreme(
    x: Array, src: Array, index: Array, axis: int, reduction: str, with_self: bool
) -> Array:
    """Ties share the gradient evenly, where `scatter_reduce` gives each the whole of it."""
    initial = x if with_self else None
    return scatter_reduce(
        src, index, size=x.shape[axis], axis=axis, reduction=reduction, initial=initial
    )


def _extreme_forward(x: Array, src: Array, index: Array, *how: Any) -> tuple[Array, Any]:
    y = _extreme(x, src, index, *how)
    return y, (x, src, index, y)


def _extreme_backward(axis: int, _: str, with_self: bool, kept: Any, dy: Array) -> tuple[Any, ...]:
    x, src, index, y = kept
    lookup: Any = jnp.take if index.ndim == 1 else jnp.take_along_axis
    wins = (src == lookup(y, index, axis, mode="clip")).astype(dy.dtype)
    # PyTorch counts `x` among the ties even where it is left out.
    own = (x == y).astype(dy.dtype)
    shares = dy / jnp.maximum(scatter_reduce(wins, index, axis=axis, initial=own), 1)
    return shares * own * with_self, wins * lookup(shares, index, axis, mode="clip"), None


_extreme.defvjp(_extreme_forward, _extreme_backward)


@aten("searchsorted")
def searchsorted(
    x: Array,
    self: Any,
    right: bool = False,
    side: str | None = None,
    out_int32: bool = False,
    sorter: Any = None,
) -> Array:
    x = x if sorter is None else jnp.take_along_axis(x, sorter, -1, mode="clip")
    find: Any = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    for _ in range(x.ndim - 1):
        find = jax.vmap(find)
    return find(x, jnp.asarray(self))


@aten("bucketize")
def bucketize(x: Any, boundaries: Array, right: bool = False, out_int32: bool = False) -> Array:
    return searchsorted(boundaries, x, right)


@aten("one_hot", is_typed=False)
def one_hot(x: Array, num_classes: int = -1) -> Array:
    if num_classes < 0:
        raise Error("The width of a one-hot encoding cannot depend on data. Give num_classes.")
    return jax.nn.one_hot(x, num_classes, dtype=jnp.int32)


@aten("bincount", is_typed=False)
def bincount(x: Array, torch_arguments: Any, weights: Any = None, minlength: int = 0) -> Array:
    """As in PopTorch, `minlength` is the length, unless the numbers are constants."""
    if (known := torch_arguments["self"].known) is not None and known.numel():
        minlength = max(minlength, int(known.max()) + 1)
    elif x.size and not minlength:
        raise Error("The number of bins cannot depend on data. Give it as minlength.")
    counted = jnp.ones(x.shape, jnp.int32) if weights is None else weights.astype(jnp.float32)
    return scatter_reduce(counted, x.astype(jnp.int32), size=minlength)


@aten("repeat_interleave.Tensor")
def repeat_positions(x: Array, output_size: int) -> Array:
    return jnp.searchsorted(jnp.cumsum(x), jnp.arange(output_size), side="right")


@aten("take")
def take(x: Array, index: Array) -> Array:
    return x.ravel()[index]


@aten("put")
def put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    return index_put(x.ravel(), [index.ravel()], source.ravel(), accumulate)


@aten("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array, out: Any) -> Array:
    mask = jnp.broadcast_to(mask, out.shape)
    places = jnp.cumsum(mask.ravel()).reshape(out.shape) - 1
    return jnp.where(mask, jnp.take(source.ravel(), places, mode="clip"), x) if source.size else x


@aten("nonzero_static")
def nonzero_static(x: Array, size: int, fill_value: int = -1) -> Array:
    return jnp.argwhere(x, size=size, fill_value=fill_value)


@aten("histc", is_typed=False)
def histc(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    x = lax.stop_gradient(x).ravel()
    low, high = (x.min(), x.max()) if min == max else (min, max)
    low, high = low - (low == high), high + (low == high)
    places = jnp.minimum(((x - low) * bins / (high - low)).astype(jnp.int32), bins - 1)
    return scatter_reduce(((x >= low) & (x <= high)).astype(x.dtype), places, size=bins)
