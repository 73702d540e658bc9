"""Convolutions, in the forms that XLA runs fastest on a CPU."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.ops.compute import Conv
from ipusim.lowering.xla.rules import rule


@rule("conv")
def _conv(op: Conv, lhs: Array, rhs: Array) -> Array:
    # XLA brings only top-level convolutions to channels-last form. Inside a loop or a branch,
    # any other form (and every gradient has one) runs 5 to 30 times slower.

    if lhs.dtype != rhs.dtype:  # two FP8 formats, which lax does not mix
        lhs, rhs = lhs.astype(np.float32), rhs.astype(np.float32)
    batch, channel, *field = op.lhs_spec
    filters, depth, *kernel = op.rhs_spec
    out_batch, out_channel, *positions = op.out_spec
    lhs = lax.transpose(lhs, (batch, *field, channel))
    rhs = lax.transpose(rhs, (*kernel, depth, filters))
    result = (_pointwise if _is_pointwise(rhs, op) else _channels_last)(lhs, rhs, op)
    return lax.transpose(result, np.argsort((out_batch, *positions, out_channel)).tolist())


def _is_pointwise(rhs: Array, op: Conv) -> bool:
    ones = {*rhs.shape[:-2], *op.lhs_dilation, op.feature_groups, op.batch_groups}
    return ones == {1} and not np.any(op.padding) and rhs.size > 0


def _pointwise(lhs: Array, rhs: Array, op: Conv) -> Array:
    x = lax.slice(lhs, (0,) * lhs.ndim, lhs.shape, (1, *op.strides, 1))
    depth, filters = rhs.shape[-2:]
    matrices = x.reshape(-1, depth), rhs.reshape(depth, filters)
    product = lax.dot_general(*matrices, (((1,), (0,)), ((), ())), op.precision, op.dtype)
    return product.reshape(*x.shape[:-1], filters)


def _channels_last(lhs: Array, rhs: Array, op: Conv) -> Array:
    feature_groups, batch_groups = op.feature_groups, op.batch_groups
    if 1 < batch_groups < rhs.shape[-1]:
        # The weight gradient of a grouped convolution, for which XLA has no kernel.
        by_group = jnp.moveaxis(lhs.reshape(batch_groups, -1, *lhs.shape[1:]), 0, -2)
        lhs = by_group.reshape(*by_group.shape[:-2], -1)
        feature_groups, batch_groups = batch_groups, 1
    last = lhs.ndim - 1
    spec = (0, last, *range(1, last))
    layout = {"lhs_spec": spec, "rhs_spec": (last, last - 1, *range(last - 1)), "out_spec": spec}
    groups = {"feature_groups": feature_groups, "batch_groups": batch_groups}
    return convolve(lhs, rhs, dataclasses.replace(op, attrs=op.attrs | layout | groups))


def convolve(lhs: Array, rhs: Array, op: Conv) -> Array:
    """The op, exactly as its attributes lay it out."""
    return lax.conv_general_dilated(
        lhs,
        rhs,
        op.strides,
        op.padding,
        op.lhs_dilation,
        op.rhs_dilation,
        lax.ConvDimensionNumbers(op.lhs_spec, op.rhs_spec, op.out_spec),
        op.feature_groups,
        op.batch_groups,
        op.precision,
        op.dtype,
    )
