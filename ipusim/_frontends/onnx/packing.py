"""Packs 4-bit lookup tables two to a byte, as an IPU would hold them.

An array of a 4-bit type takes a byte for each element, which would double a table in a report.
"""

import functools

import ml_dtypes
import numpy as np
import onnx

from ipusim._frontends.onnx.weights import Weight
from ipusim._operators import protos
from ipusim._operators.microsoft.domain import DOMAIN


def with_packed_table(node: onnx.NodeProto, weights: dict[str, Weight]) -> onnx.NodeProto:
    """The same lookup in its form for bytes, whose weights are added. Or else `node` itself."""
    if (node.domain, node.op_type) != (DOMAIN, "GatherBlockQuantized"):
        return node
    data, indices, scales, zero_points = [*node.input, ""][:4]
    table, settings = weights.get(data), protos.attributes_of(node)
    if (
        table is None
        or table.dtype not in (ml_dtypes.int4, ml_dtypes.uint4)
        or len(table.shape) != 2
        or table.shape[1] % 2
        or (settings.get("gather_axis", 0) % 2, settings.get("quantize_axis", 1) % 2) != (0, 1)
        or not weights.keys() >= {scales, zero_points or scales}
    ):
        return node
    parts = {f"{data}/packed": table}
    if zero_points:
        parts[f"{zero_points}/packed"] = weights[zero_points]
    elif table.dtype == ml_dtypes.uint4:  # that of bytes defaults to 8
        parts[f"{data}/zeros"] = Weight.of(np.zeros(weights[scales].shape, table.dtype))
    for name, weight in parts.items():
        shape = (weight.shape[0], -(-weight.shape[1] // 2))
        weights[name] = Weight(shape, np.dtype(np.uint8), functools.partial(_packed, weight))
    packed, *zeros = parts
    settings["bits"] = 4
    inputs = [packed, indices, scales, *zeros]
    return onnx.helper.make_node(
        node.op_type, inputs, node.output, node.name, domain=DOMAIN, **settings
    )


def _packed(weight: Weight) -> np.ndarray:
    """Signed numbers are raised by 8, as their zero points are."""
    levels = weight.read().astype(np.int8) + (8 if weight.dtype == ml_dtypes.int4 else 0)
    levels = np.pad(levels.view(np.uint8), [(0, 0), (0, levels.shape[1] % 2)])
    return levels[:, ::2] | levels[:, 1::2] << 4
