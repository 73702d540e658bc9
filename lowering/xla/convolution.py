"""Convolutions and the gradient of pooling, in the forms that XLA runs fastest on a CPU."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.graph import Op
from ipusim.lowering.xla.rules import rule

_MOST_TAPS = 32  # each tap of a pooling window is unrolled


@rule("conv")
def _conv(op: Op, lhs: Array, rhs: Array) -> Array:
    # XLA brings only top-level convolutions to channels-last form. Inside a loop or a branch,
    # any other form (and every gradient has one) runs 5 to 30 times slower.
    attrs = op.attrs
    if lhs.dtype != rhs.dtype:  # two FP8 formats, which lax does not mix
        lhs, rhs = lhs.astype(np.float32), rhs.astype(np.float32)
    batch, channel, *field = attrs["lhs_spec"]
    filters, depth, *kernel = attrs["rhs_spec"]
    out_batch, out_channel, *positions = attrs["out_spec"]
    lhs = lax.transpose(lhs, (batch, *field, channel))
    rhs = lax.transpose(rhs, (*kernel, depth, filters))
    result = (_pointwise if _is_pointwise(rhs, attrs) else _channels_last)(lhs, rhs, attrs)
    return lax.transpose(result, np.argsort((out_batch, *positions, out_channel)).tolist())


def _is_pointwise(rhs: Array, attrs: dict[str, Any]) -> bool:
    ones = {*rhs.shape[:-2], *attrs["lhs_dilation"], attrs["feature_groups"], attrs["batch_groups"]}
    return ones == {1} and not np.any(attrs["padding"]) and rhs.size > 0


def _pointwise(lhs: Array, rhs: Array, attrs: dict[str, Any]) -> Array:
    x = lax.slice(lhs, (0,) * lhs.ndim, lhs.shape, (1, *attrs["strides"], 1))
    depth, filters = rhs.shape[-2:]
    matrices = x.reshape(-1, depth), rhs.reshape(depth, filters)
    product = lax.dot_general(
        *matrices, (((1,), (0,)), ((), ())), attrs["precision"], attrs["dtype"]
    )
    return product.reshape(*x.shape[:-1], filters)


def _channels_last(lhs: Array, rhs: Array, attrs: dict[str, Any]) -> Array:
    feature_groups, batch_groups = attrs["feature_groups"], attrs["batch_groups"]
    if 1 < batch_groups < rhs.shape[-1]:
        # The weight gradient of a grouped convolution, for which XLA has no kernel.
        by_group = jnp.moveaxis(lhs.reshape(batch_groups, -1, *lhs.shape[1:]), 0, -2)
        lhs = by_group.reshape(*by_group.shape[:-2], -1)
        feature_groups, batch_groups = batch_groups, 1
    last = lhs.ndim - 1
    spec = (0, last, *range(1, last))
    layout = {"lhs_spec": spec, "rhs_spec": (last, last - 1, *range(last - 1)), "out_spec": spec}
    groups = {"feature_groups": feature_groups, "batch_groups": batch_groups}
    return convolve(lhs, rhs, {**attrs, **layout, **groups})


def convolve(lhs: Array, rhs: Array, attrs: dict[str, Any]) -> Array:
    """The `conv` op of these attributes, exactly as they lay it out."""
    return lax.conv_general_dilated(
        lhs,
        rhs,
        attrs["strides"],
        attrs["padding"],
        attrs["lhs_dilation"],
        attrs["rhs_dilation"],
        lax.ConvDimensionNumbers(attrs["lhs_spec"], attrs["rhs_spec"], attrs["out_spec"]),
        attrs["feature_groups"],
        attrs["batch_groups"],
        attrs["precision"],
        attrs["dtype"],
    )


@rule("pool_grad")
def _pool_grad(op: Op, gradient: Array, x: Array) -> Array:
    window, strides, padding = (op.attrs[key] for key in ("window", "strides", "padding"))
    is_max = op.attrs["op"] == "max"
    if math.prod(window) > _MOST_TAPS or not gradient.size or np.min(padding) < 0:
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
    winners = lax.optimization_barrier(_winning_taps(padded, gradient.shape, window, strides))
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


def _winning_taps(x: Array, shape: tuple[int, ...], window: Any, strides: Any) -> Array:
    """For each window, the number of its first largest element."""
    best, winners = None, jnp.zeros(shape, np.int32)
    for number, tap in enumerate(np.ndindex(*window)):
        stops = [t + (n - 1) * s + 1 for t, n, s in zip(tap, shape, strides, strict=True)]
        value = lax.slice(x, tap, stops, strides)
        keeps = True if best is None else best >= value
        best = value if best is None else jnp.where(keeps, best, value)
        winners = jnp.where(keeps, winners, number)
    return winners
