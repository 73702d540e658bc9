"""Convolutions, in the one form that XLA's CPU kernels take."""

import numpy as np
from jax import Array, lax

from ipusim.ir.graph import Op
from ipusim.lowering.xla.rules import rule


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
    last = len(field) + 1
    channels_last = (0, last, *range(1, last))
    result = lax.conv_general_dilated(
        lax.transpose(lhs, (batch, *field, channel)),
        lax.transpose(rhs, (*kernel, depth, filters)),
        attrs["strides"],
        attrs["padding"],
        attrs["lhs_dilation"],
        attrs["rhs_dilation"],
        lax.ConvDimensionNumbers(channels_last, (last, last - 1, *range(last - 1)), channels_last),
        attrs["feature_groups"],
        attrs["batch_groups"],
        attrs["precision"],
        attrs["dtype"],
    )
    return lax.transpose(result, np.argsort((out_batch, *positions, out_channel)).tolist())
