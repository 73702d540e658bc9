"""Reductions, running sums and sorting. Halves are summed in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipusim._operators.graphcore.readings import magnitude
from ipusim._operators.values import widened
from ipusim._torch.aten.registry import aten
from ipusim._torch.tensors import with_gradient_of


def _axes(x: Array, dim: Any) -> tuple[int, ...]:
    """None and an empty list are every axis. A result is reshaped for `keepdim` afterwards."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(each % x.ndim for each in dims) if x.ndim else ()


def _in_own_type(
    function: Callable[..., Array], x: Array, out: Any, dim: Any = None, keepdim: bool = False
) -> Array:
    return function(widened(x.astype(out.dtype)), _axes(x, dim))


for _name in ("sum", "mean", "prod", "amax", "amin", "any", "all"):
    aten(_name)(functools.partial(_in_own_type, getattr(jnp, _name)))
aten("logsumexp")(functools.partial(_in_own_type, jax.nn.logsumexp))


def _position(
    function: Callable[..., Array], x: Array, dim: Any = None, keepdim: bool = False
) -> Array:
    return function(jnp.atleast_1d(x), dim)


def _extreme(
    function: Callable[..., Array], x: Array, dim: int, keepdim: bool = False
) -> tuple[Array, Array]:
    """The gradient goes to the one element whose position is returned."""
    x = jnp.atleast_1d(x)
    positions = function(x, dim, keepdims=True)
    return jnp.take_along_axis(x, positions, dim, mode="clip"), positions


for _name in ("max", "min"):
    aten(f"arg{_name}")(functools.partial(_position, getattr(jnp, f"arg{_name}")))
    aten(_name)(functools.partial(_extreme, getattr(jnp, f"arg{_name}")))
aten("max")(lambda x: jnp.max(x))
aten("min")(lambda x: jnp.min(x))


@aten("var")
def var(
    x: Array, dim: Any = None, correction: Any = None, unbiased: bool = True, keepdim: bool = False
) -> Array:
    return jnp.var(
        widened(x), _axes(x, dim), ddof=int(unbiased) if correction is None else correction
    )


@aten("std")
def std(
    x: Array, dim: Any = None, correction: Any = None, unbiased: bool = True, keepdim: bool = False
) -> Array:
    return _root(var(x, dim, correction, unbiased), 2)


@aten("var_mean")
def var_mean(
    x: Array, dim: Any = None, correction: Any = None, unbiased: bool = True, keepdim: bool = False
) -> tuple[Array, Array]:
    return var(x, dim, correction, unbiased), widened(x).mean(_axes(x, dim))


@aten("std_mean")
def std_mean(
    x: Array, dim: Any = None, correction: Any = None, unbiased: bool = True, keepdim: bool = False
) -> tuple[Array, Array]:
    return std(x, dim, correction, unbiased), widened(x).mean(_axes(x, dim))


def _root(x: Array, degree: float) -> Array:
    """Its gradient at 0 is 0."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))


@aten("linalg_vector_norm")
def norm(x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Array:
    sizes, axes = magnitude(widened(x)), _axes(x, dim)
    if math.isinf(ord):
        return sizes.max(axes) if ord > 0 else sizes.min(axes)
    if ord in (0, 1):
        return (sizes if ord else sizes != 0).sum(axes)
    return _root((jnp.square(widened(x)) if ord == 2 else sizes**ord).sum(axes), ord)


@aten("_cdist_forward", "cdist")
def cdist(x: Array, x2: Array, p: float = 2, compute_mode: Any = None) -> Array:
    return norm(x[..., :, None, :] - x2[..., None, :, :], p, -1)


def _running(function: Callable[..., Array], x: Array, out: Any, dim: int) -> Array:
    x = jnp.atleast_1d(widened(x.astype(out.dtype)))
    return function(x, dim % x.ndim)


aten("cumsum")(functools.partial(_running, lax.cumsum))
aten("cumprod")(functools.partial(_running, lax.cumprod))
aten("logcumsumexp")(functools.partial(_running, lax.cumlogsumexp))


@aten("sort")
def sort(
    x: Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    order = jnp.argsort(lax.stop_gradient(x), dim, descending=descending)
    return jnp.take_along_axis(x, order, dim, mode="clip"), order


@aten("topk")
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Array]:
    if largest and x.ndim:
        return [jnp.moveaxis(y, -1, dim) for y in lax.top_k(jnp.moveaxis(x, dim, -1), k)]
    return [lax.slice_in_dim(y, 0, k, axis=dim % y.ndim) for y in sort(x, dim)]


@aten("kthvalue")
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> list[Array]:
    return [lax.index_in_dim(y, k - 1, dim % y.ndim) for y in sort(x, dim)]


def _median(skips_nan: bool, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:  # equals share the gradient
        middle = _median(skips_nan, lax.stop_gradient(x).ravel(), 0)[0].reshape(())
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return middle
        return with_gradient_of(jnp.mean(x, where=x == middle), middle)
    values, order = sort(x, dim)
    size, numbers = values.shape[dim], (~jnp.isnan(values)).sum(dim, keepdims=True)
    place = jnp.maximum(numbers - 1, 0) // 2
    if not skips_nan:
        place = jnp.where(numbers < size, numbers, place)
    return [jnp.take_along_axis(y, place, dim, mode="clip") for y in (values, order)]


aten("median")(functools.partial(_median, False))
aten("nanmedian")(functools.partial(_median, True))


def _running_extreme(beats: Callable[..., Array], x: Array, dim: int) -> tuple[Array, Array]:
    """The last of equals wins, and a NaN beats everything."""

    def better(old: Any, new: Any) -> Any:
        wins = beats(new[0], old[0]) | jnp.isnan(new[0])
        return tuple(jnp.where(wins, b, a) for a, b in zip(old, new, strict=True))

    x = jnp.atleast_1d(x)
    places = lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim)
    _, places = lax.associative_scan(better, (lax.stop_gradient(x), places), axis=dim % x.ndim)
    return jnp.take_along_axis(x, places, dim, mode="clip"), places


aten("cummax")(functools.partial(_running_extreme, jnp.greater_equal))
aten("cummin")(functools.partial(_running_extreme, jnp.less_equal))


@aten("mode")
def mode(x: Array, dim: int = -1, keepdim: bool = False) -> list[Array]:
    """The least of the commonest values, at its last position."""
    values, order = (jnp.moveaxis(y, dim, -1) for y in sort(x, dim))
    places = jnp.arange(values.shape[-1])
    starts = jnp.where(values != jnp.roll(values, 1, -1), places, 0)
    end = (places - lax.cummax(starts, starts.ndim - 1)).argmax(-1, keepdims=True)
    return [jnp.take_along_axis(y, end, -1, mode="clip") for y in (values, order)]
