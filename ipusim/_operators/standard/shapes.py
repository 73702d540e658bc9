"""Operators that make tensors, tell their shapes or rearrange them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import (
    Tensor,
    Value,
    ints,
    is_integer,
    narrow,
    normalize_axis,
    widened,
)
from ipusim.ir.errors import Error


@operator("Constant")
def constant(**attributes: Any) -> Tensor:
    if len(attributes) != 1:
        raise Error(f"it needs one value attribute, not {len(attributes)}")
    ((kind, value),) = attributes.items()
    if kind.startswith("value_string"):
        raise Error("an IPU has no string type")
    if kind.startswith("value_"):
        return np.array(value, np.int64 if kind.startswith("value_int") else np.float32)
    return value


@operator("Identity", narrows=False)
def identity(x: Value = None) -> Value:
    return x


@operator("Shape", narrows=False)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", narrows=False)
def size_of(x: Tensor) -> Tensor:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape", static=["shape"], folds=True)
def constant_of_shape(node: Node, shape: Tensor, *, value: Tensor = None) -> Tensor:
    sizes = node.allocate(ints(shape))
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return node.xp.broadcast_to(fill if node.xp is np else narrow(fill), sizes)


@operator("Range", static=["start", "limit", "delta"], folds=True)
def arange(
    node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    first, end, step = (widened(operand).item() for operand in (start, limit, delta))
    if step == 0:
        raise Error("its step is zero")
    whole = is_integer(start.dtype)
    count = max(0, -((first - end) // step) if whole else math.ceil((end - first) / step))
    node.allocate([count])
    dtype = start.dtype
    if node.xp is jnp:
        dtype = narrow(np.array([first, first + (count - 1) * step], dtype)).dtype
    steps = node.xp.arange(count, dtype=widened(np.zeros((), dtype)).dtype)
    return (steps * step + first).astype(dtype)


@operator("EyeLike")
def eye_like(node: Node, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return jnp.eye(rows, columns, k, x.dtype if dtype is None else node.dtype(dtype))


@operator("Reshape", static=["shape"], folds=True)
def reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = [
        x.shape[axis] if size == 0 and not allowzero else size
        for axis, size in enumerate(ints(shape))
    ]
    if min(sizes, default=0) < -1:
        raise Error(f"{sizes} is not a shape")
    if x.size == 0 and -1 in sizes and not allowzero:
        # The copied zeros stand on both sides, so the other axes decide.
        rest = math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
        sizes[sizes.index(-1)] = rest if 0 in sizes else 0
    return node.xp.reshape(x, sizes)


@operator("Flatten", folds=True)
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return node.xp.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", static=["axes"], folds=True)
def squeeze(node: Node, x: Tensor, axes: Any = None) -> Tensor:
    return node.xp.squeeze(x, None if axes is None or not np.size(axes) else tuple(ints(axes)))


@operator("Unsqueeze", static=["axes"], folds=True)
def unsqueeze(node: Node, x: Tensor, axes: Any) -> Tensor:
    return node.xp.expand_dims(x, tuple(ints(axes)))


@operator("Transpose", folds=True)
def transpose(node: Node, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return node.xp.transpose(x, perm)


@operator("Expand", static=["shape"], folds=True)
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return node.xp.broadcast_to(x, node.allocate(jnp.broadcast_shapes(x.shape, tuple(ints(shape)))))


@operator("Tile", static=["repeats"], folds=True)
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    node.allocate([size * times for size, times in zip(x.shape, ints(repeats), strict=True)])
    return node.xp.tile(x, ints(repeats))


@operator("Concat", folds=True)
def concat(node: Node, *parts: Tensor, axis: int = 1) -> Tensor:
    # PyTorch lets an empty vector join tensors of any rank.
    return node.xp.concatenate([part for part in parts if part.shape != (0,)] or parts, axis)


@operator("Split", static=["split"], folds=True)
def split_tensor(
    node: Node, x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    length, count = x.shape[normalize_axis(axis, x.ndim)], len(node.proto.output)
    if split is not None and np.size(split):
        sizes = ints(split)
    elif num_outputs is None and length % count:
        raise Error(f"an axis of {length} does not split into {count} equal parts")
    else:
        each = -(-length // count)
        sizes = [each] * (count - 1) + [length - each * (count - 1)]
    if len(sizes) != count or num_outputs not in (None, count):
        raise Error(f"it has {count} outputs for {num_outputs or len(sizes)} parts")
    return tuple(split_into(node, x, sizes, axis))


def split_into(node: Node, x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise Error(f"parts of {sizes} do not make up an axis of {x.shape[axis]}")
    return node.xp.split(x, np.cumsum(sizes[:-1], dtype=int).tolist(), axis) if sizes else []


@operator("Slice", static=["starts", "ends", "axes", "steps"], folds=True)
def slice_tensor(
    node: Node, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    axes = range(np.size(starts)) if axes is None else ints(axes)
    steps = [1] * len(axes) if steps is None else ints(steps)
    for axis, start, end, step in zip(axes, ints(starts), ints(ends), steps, strict=True):
        axis = normalize_axis(axis, x.ndim)
        size = x.shape[axis]
        # Going backwards, ONNX moves a start before the beginning onto the first element.
        picked = range(size)[max(start, -size) : end : step]
        if node.xp is np:
            x = np.take(x, np.array(picked, np.int64), axis)
        elif len(picked) < 2:
            first = picked[0] if picked else 0
            x = lax.slice_in_dim(x, first, first + len(picked), 1, axis)
        else:
            low, high = sorted((picked[0], picked[-1]))
            x = lax.slice_in_dim(x, low, high + 1, abs(step), axis)
            x = x if step > 0 else lax.rev(x, [axis])
    return x


@operator("Pad", static=["pads", "axes"])
def pad(
    node: Node, x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    axes = range(x.ndim) if axes is None else [normalize_axis(a, x.ndim) for a in ints(axes)]
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, *np.reshape(ints(pads), (2, -1)).tolist(), strict=True):
        widths[axis] = (before, after)
    node.allocate([size + sum(width) for size, width in zip(x.shape, widths, strict=True)])
    fill = jnp.asarray(0 if value is None or not np.size(value) else value, x.dtype).reshape(())
    if mode == "constant":
        return lax.pad(x, fill, [(before, after, 0) for before, after in widths])
    if mode not in ("reflect", "edge", "wrap"):
        raise Error(f"{mode!r} is not a mode of padding")
    x = lax.pad(x, fill, [(min(before, 0), min(after, 0), 0) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        if before > 0 or after > 0:
            node.allocate_on_host(x.shape[axis] + max(before, 0) + max(after, 0))
            sources = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = jnp.take(x, sources, axis, mode="clip")
    return x


@operator("Trilu")
def triangle(x: Tensor, k: Tensor = None, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape[-2:]
    diagonal = jnp.arange(columns) - jnp.arange(rows)[:, None]
    k = 0 if k is None else k.reshape(())
    return jnp.where(diagonal >= k if upper else diagonal <= k, x, jnp.zeros((), x.dtype))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    block, depth = blocksize, channels // blocksize**2
    parts, order = {
        "DCR": ((block, block, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, block, block), (0, 1, 4, 2, 5, 3)),
    }[mode]
    x = jnp.reshape(x, (batch, *parts, height, width)).transpose(order)
    return x.reshape(batch, depth, height * block, width * block)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    block, rows, columns = blocksize, height // blocksize, width // blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    x = jnp.reshape(x, (batch, channels, rows, block, columns, block)).transpose(order)
    return x.reshape(batch, channels * block**2, rows, columns)
