"""Pooling and its gradient. XLA's own kernels for these take one element at a time."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.graph import Shape
from ipusim.ir.ops.compute import Pool, PoolGradient, Pooling
from ipusim.lowering.xla.rules import rule

_MOST_TAPS = 32  # each tap of a window is unrolled


@rule("pool")
def _pool(op: Pool, x: Array) -> Array:
    shape = op.output.shape
    geometry = op.window, op.strides, op.padding, op.input_dilation, op.window_dilation
    window, strides, padding, *dilations = geometry
    combine, start = getattr(lax, op.op), _neutral(op.op, x.dtype)

    def plain(x: Array) -> Array:
        return lax.reduce_window(x, start, combine, *geometry)

    is_simple = _unrolls(op) and np.max(dilations) == 1 and window[-1] == 1
    if op.op == "add" or not is_simple:
        return plain(x)

    @jax.custom_jvp
    def unrolled(x: Array) -> Array:
        padded = lax.pad(x, start, [(a, b, 0) for a, b in padding])
        return functools.reduce(combine, _taps(padded, shape, window, strides))

    # A chain of maxima would share the gradient among ties, where pooling gives it to the first.
    unrolled.defjvp(functools.partial(jax.jvp, plain))
    return unrolled(x)


def _neutral(combine: str, dtype: Any) -> np.ndarray:
    if combine == "add":
        return np.zeros((), dtype)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    low, high = (-np.inf, np.inf) if is_float else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return np.array(low if combine == "max" else high, dtype)


def _unrolls(op: Pooling) -> bool:
    is_empty = not all(x.size for x in (*op.inputs, op.output)) or not op.output.shape
    return not is_empty and math.prod(op.window) <= _MOST_TAPS and np.min(op.padding) >= 0


def _taps(x: Array, shape: Shape, window: Shape, strides: Shape) -> Iterator[Array]:
    """For each position in a window, what all the windows hold there."""
    for tap in np.ndindex(*window):
        stops = [t + (n - 1) * s + 1 for t, n, s in zip(tap, shape, strides, strict=True)]
        yield lax.slice(x, tap, stops, strides)


@rule("pool_grad")
def _pool_grad(op: PoolGradient, gradient: Array, x: Array) -> Array:
    window, strides, padding = op.window, op.strides, op.padding
    is_max = op.op == "max"
    if not _unrolls(op):
        return lax.select_and_scatter_add_p.bind(
            gradient,
            x,
            select_prim=lax.ge_p if is_max else lax.le_p,
            window_dimensions=window,
            window_strides=strides,
            padding=padding,
        )
    # XLA scatters one element at a time. Here every element looks up the windows that it won.
    keys = lax.stop_gradient(x if is_max else -x)
    padded = lax.pad(keys, np.array(-np.inf, x.dtype), [(a, b, 0) for a, b in padding])
    winners = lax.optimization_barrier(_winners(_taps(padded, gradient.shape, window, strides)))
    cells = [-(-size // stride) for size, stride in zip(padded.shape, strides, strict=True)]
    shape = [n for pair in zip(cells, strides, strict=True) for n in pair]
    total = jnp.zeros(shape, gradient.dtype)
    # Position `cell * stride + phase` is tap `shift * stride + phase` of window `cell - shift`.
    for shifts in itertools.product(
        *(range(-(-w // s)) for w, s in zip(window, strides, strict=True))
    ):
        phases = np.ix_(
            *(shift * s + np.arange(s) for shift, s in zip(shifts, strides, strict=True))
        )
        inside = np.all(np.broadcast_arrays(*map(np.less, phases, window)), axis=0)
        taps = np.where(inside, np.ravel_multi_index(phases, window, mode="clip"), -1)
        margins = [
            (a, n - a - size, 0) for a, n, size in zip(shifts, cells, gradient.shape, strict=True)
        ]
        winner, share = (
            jnp.expand_dims(lax.pad(y, np.zeros((), y.dtype), margins), range(1, len(shape), 2))
            for y in (winners, gradient)
        )
        own = np.expand_dims(taps.astype(winners.dtype), tuple(range(0, len(shape), 2)))
        total += jnp.where(winner == own, share, 0)
    whole = total.reshape([n * stride for n, stride in zip(cells, strides, strict=True)])
    starts = [before for before, _ in padding]
    return lax.slice(whole, starts, np.add(starts, x.shape).tolist())


def _winners(taps: Iterator[Array]) -> Array:
    """For each window, the number of its first largest tap."""
    best = next(taps)
    winners = jnp.zeros(best.shape, np.int32)
    for number, value in enumerate(taps, start=1):
        keeps = best >= value
        best, winners = jnp.where(keeps, best, value), jnp.where(keeps, winners, number)
    return winners
