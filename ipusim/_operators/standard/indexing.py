"""Gathers, scatters and other operators that are steered by indices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim._operators.node import Node
from ipusim._operators.registry import operator
from ipusim._operators.values import Tensor, along, is_integer, normalize_axis, on_host, widened
from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float


def positions(node: Node, indices: Tensor, size: Any) -> Tensor:
    """`indices` into an axis of `size`, checked, with those that count from the end resolved."""
    if not is_integer(indices.dtype):
        raise Error(f"indices must be integers, not {indices.dtype}")
    size = np.asarray(size, np.int32)
    if indices.dtype.kind == "u" or indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    if node.can_require(indices):
        problem = f"an index is out of range for a size of {size.tolist()}"
        node.require((indices >= -size) & (indices < size), problem)
    return from_start(indices, size)


def from_start(indices: Tensor, size: Any) -> Tensor:
    return (np if on_host(indices) else jnp).where(indices < 0, indices + size, indices)


@operator("Gather", folds=True)
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    indices = positions(node, indices, x.shape[axis])
    if node.xp is jnp and on_host(indices) and indices.ndim == 0:
        return lax.index_in_dim(x, int(indices), axis, keepdims=False)
    node.allocate(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return node.xp.take(x, indices, axis, mode="clip")


@operator("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    limits = [x.shape[axis] if each == axis else size for each, size in enumerate(indices.shape)]
    x = lax.slice(x, [0] * x.ndim, limits)
    return jnp.take_along_axis(x, positions(node, indices, x.shape[axis]), axis, mode="clip")


def _tuple_index(node: Node, indices: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    depth = indices.shape[-1]
    if depth > len(shape):
        raise Error(f"an index of {depth} parts is too long for {len(shape)} dimensions")
    indices = positions(node, indices, shape[:depth])
    return tuple(indices[..., part] for part in range(depth))


@operator("GatherND")
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < min(x.ndim, indices.ndim):
        raise Error(f"batch_dims cannot be {batch_dims}")

    def pick(data: Tensor, index: tuple[Tensor, ...]) -> Tensor:
        return data.at[index].get(mode="clip")

    for _ in range(batch_dims):
        pick = jax.vmap(pick)
    return pick(jnp.asarray(x), _tuple_index(node, indices, x.shape[batch_dims:]))


def _scatter(x: Tensor, index: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    x = jnp.asarray(x)
    if reduction == "mean":
        counts = jnp.ones(x.shape, np.int32).at[index].add(1)
        total = widened(x).at[index].add(widened(updates))
        counts = counts.astype(total.dtype)
        return (total // counts if is_integer(x.dtype) else total / counts).astype(x.dtype)
    if x.dtype == np.bool_:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    methods = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}
    return getattr(x.at[index], methods[reduction])(updates)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    node: Node,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    if indices.shape != updates.shape:
        raise Error(f"indices and updates differ in shape: {indices.shape} and {updates.shape}")
    if indices.ndim != x.ndim or any(
        each != axis and indices.shape[each] > x.shape[each] for each in range(x.ndim)
    ):
        raise Error(f"indices of shape {indices.shape} do not suit data of shape {x.shape}")
    index = list(jnp.indices(indices.shape, np.int32, sparse=True))
    index[axis] = positions(node, indices, x.shape[axis])
    return _scatter(x, tuple(index), updates, reduction)


@operator("ScatterND")
def scatter_nd(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    expected = indices.shape[:-1] + x.shape[indices.shape[-1] :]
    if updates.shape != expected:
        raise Error(f"its updates must have the shape {expected}, not {updates.shape}")
    return _scatter(x, _tuple_index(node, indices, x.shape), updates, reduction)


@operator("TensorScatter")
def update_cache(
    node: Node,
    cache: Tensor,
    update: Tensor,
    starts: Tensor = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normalize_axis(axis, cache.ndim)
    batch, length = cache.shape[0], cache.shape[axis]
    starts = jnp.zeros(batch, np.int32) if starts is None else starts
    slots = starts[:, None] + jnp.arange(update.shape[axis])
    slots = {"circular": slots % length, "linear": slots}[mode]
    index = (jnp.arange(batch)[:, None], positions(node, slots, length))
    written = jnp.moveaxis(cache, axis, 1).at[index].set(jnp.moveaxis(update, axis, 1))
    return jnp.moveaxis(written, 1, axis)


def one_hot(indices: Tensor, values: Tensor, classes: int, axis: int) -> Tensor:
    """`values` is [off, on]. An index that is negative or too large turns nothing on."""
    axis = normalize_axis(axis, indices.ndim + 1)
    indices = jnp.expand_dims(indices.astype(np.int32), axis)
    off, on = values.reshape(2)
    return jnp.where(indices == along(jnp.arange(classes), axis, indices.ndim), on, off)


@operator("OneHot", static=["depth"])
def encode_one_hot(
    node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    classes = node.allocate([*indices.shape, int(depth.item())])[-1]
    return one_hot(from_start(indices.astype(np.int32), classes), values, classes, axis)


def top_k(x: Tensor, k: int, axis: int, largest: int) -> tuple[Tensor, Tensor]:
    """The values in order, and their indices. Of equal values the first comes first."""
    x = jnp.moveaxis(x, axis, -1)
    keys = x if largest else -x if is_float(x.dtype) else ~x
    keys = jnp.where(keys == 0, jnp.zeros_like(keys), keys)  # XLA would rank -0 below +0
    _, indices = lax.top_k(keys, k)
    values = jnp.take_along_axis(x, indices, -1, mode="clip")
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)


@operator("TopK", static=["k"])
def select_top_k(
    x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, indices = top_k(x, int(np.asarray(k).item()), axis, largest)
    return values, indices.astype(int)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise Error("batch_axis and time_axis must be 0 and 1, in either order")
    steps = along(jnp.arange(x.shape[time_axis]), time_axis, x.ndim)
    lengths = along(lengths, batch_axis, x.ndim)
    sources = jnp.where(steps < lengths, lengths - 1 - steps, steps)
    return jnp.take_along_axis(x, sources, time_axis, mode="clip")
