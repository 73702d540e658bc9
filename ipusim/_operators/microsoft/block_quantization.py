"""Weights of a few bits, with a scale for each block.

They stay packed on the device, and are unpacked where they are used.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.microsoft.domain import microsoft, refuse
from ipusim._operators.microsoft.fusions import plus
from ipusim._operators.node import Node
from ipusim._operators.standard.indexing import from_start, gather
from ipusim._operators.values import Tensor, normalize_axis
from ipusim.ir.errors import Error


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes of the last axis, from the lowest bits up."""
    if bits not in (2, 4, 8):
        raise Error(f"its bits must be 2, 4 or 8, not {bits}")
    if bits == 8:
        return packed
    fields = jnp.right_shift(packed[..., None], np.arange(0, 8, bits, dtype=np.uint8))
    return (fields & (2**bits - 1)).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


@microsoft("MatMulNBits")
def matmul_packed(
    node: Node,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor = None,
    groups: Tensor = None,
    bias: Tensor = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` is the least precision allowed for `a`, and `a` keeps all that it has."""
    refuse("Export the model for the CPU", weight_prepacked=weight_prepacked)
    blocks = -(-K // block_size)
    if a.shape[-1] != K or 8 * b.size != N * blocks * block_size * bits:
        raise Error(
            f"inputs of shapes {a.shape} and {b.shape} do not suit K={K} and N={N}, "
            f"in blocks of {block_size} with {bits} bits"
        )
    if zero_points is None:
        zero_points = np.full((1, 1), 2 ** (bits - 1))
    elif zero_points.dtype == np.uint8:
        zero_points = _unpacked(zero_points.reshape(N, -1), bits)[:, :blocks]
    else:
        zero_points = zero_points.reshape(N, blocks)
    zero_points, scales = zero_points.astype(a.dtype), scales.reshape(N, blocks)
    levels = _unpacked(b.reshape(N, blocks, -1), bits).astype(a.dtype)
    if groups is None:
        w = ((levels - zero_points[..., None]) * scales[..., None]).reshape(N, -1)[:, :K]
    else:
        zero_points, scales = (
            gather(node, jnp.broadcast_to(x, (N, blocks)), groups[:K], axis=1)
            for x in (zero_points, scales)
        )
        w = (levels.reshape(N, -1)[:, :K] - zero_points) * scales
    return plus(lax.dot_general(a, w, (((a.ndim - 1,), (1,)), ((), ()))), bias)


@microsoft("GatherBlockQuantized")
def gather_packed(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Looks up first, so that only the chosen rows are unpacked. One out of range is zero."""
    axis, blocked = (normalize_axis(each, data.ndim) for each in (gather_axis, quantize_axis))
    is_packed = data.dtype == np.uint8
    if is_packed and axis != 0:
        raise Error("its data is packed into bytes, so its gather_axis must be 0")
    rows = from_start(jnp.ravel(indices), data.shape[axis])
    levels = jnp.take(data, rows, axis, mode="clip")
    levels = _unpacked(levels, bits) if is_packed else levels
    block_size = block_size or data.shape[blocked]

    def spread(parameter: Tensor, is_packed: bool = False) -> Tensor:
        picked = jnp.take(
            parameter, rows // block_size if axis == blocked else rows, axis, mode="clip"
        )
        picked = (_unpacked(picked, bits) if is_packed else picked).astype(scales.dtype)
        if axis == blocked:
            return picked
        picked = jnp.repeat(picked, block_size, blocked)
        sizes = map(min, picked.shape, levels.shape)
        return lax.slice(picked, [0] * picked.ndim, list(sizes))

    y = levels.astype(scales.dtype)
    if zero_points is not None:
        y -= spread(zero_points, is_packed)
    elif is_packed:
        y -= 2 ** (bits - 1)
    exists = jnp.expand_dims((rows >= 0) & (rows < data.shape[axis]), range(1, data.ndim - axis))
    y = jnp.where(exists, y * spread(scales), 0)
    return y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
