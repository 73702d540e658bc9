"""Scatter-reduce of the rows of a matrix into a table.

`slots` gives each row its row of the table. A row whose slot equals the table's size is dropped.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipusim.lowering.xla import compat
from ipusim.lowering.xla.scatter_reduce import buckets


def reduce_rows(
    rows: jax.Array, slots: Any, initial: jax.Array | None, size: int, reduction: str
) -> jax.Array:
    """Slots that come as a NumPy array are known ahead, which may allow a faster way."""
    wide = accumulation_type(rows.dtype, reduction)
    start = None if initial is None else initial.astype(wide)
    known = isinstance(slots, np.ndarray) and reduction in ("max", "min")
    fold = buckets.extreme_rows if known and buckets.pays_off(*rows.shape) else _scatter
    return fold(rows.astype(wide), slots, start, size, reduction).astype(rows.dtype)


def accumulation_type(dtype: Any, reduction: str) -> Any:
    if dtype.itemsize >= 4:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        accumulates = reduction in ("sum", "mean", "mul")
        return jnp.float32 if accumulates or dtype.itemsize == 1 else dtype
    return jnp.int32 if reduction == "mean" or dtype == jnp.bool_ else dtype


def _scatter(
    rows: jax.Array, slots: Any, initial: jax.Array | None, size: int, reduction: str
) -> jax.Array:
    start = initial
    if start is None:
        start = jnp.full((size, rows.shape[1]), neutral(reduction, rows.dtype), rows.dtype)
    if reduction == "none":
        winners = last_writers(slots, size)
        return jnp.where(winners[:, None] >= 0, read(rows, winners), start) if len(rows) else start

    method = {"sum": "add", "mean": "add", "mul": "multiply"}.get(reduction, reduction)
    is_extreme = reduction in ("max", "min")
    if is_extreme:  # an untouched slot is finished from the start, which saves a pass over them all
        start = finished(start, slots, reduction, initial is not None)
    is_plain = rows.dtype == np.float32 and jax.sharding.get_abstract_mesh().empty
    if is_extreme and is_plain and buckets.pays_off(*rows.shape):
        axes = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        scatter = functools.partial(getattr(lax, f"scatter_{method}"), dimension_numbers=axes)
        return compat.scatter_with(_EXTREMES[method], scatter, start, slots[:, None], rows)
    table = getattr(start.at[slots], method)(rows, mode="drop", wrap_negative_indices=False)
    return table if is_extreme else finished(table, slots, reduction, initial is not None)


def _extreme(beats: Callable[..., jax.Array], old: jax.Array, new: jax.Array) -> jax.Array:
    """XLA's own maximum takes half as long again. Setting every bit makes a NaN."""
    bits = lax.bitcast_convert_type(lax.select(beats(new, old), new, old), np.int32)
    return lax.bitcast_convert_type(bits | -(new != new).astype(np.int32), np.float32)


_EXTREMES = {"max": functools.partial(_extreme, lax.gt), "min": functools.partial(_extreme, lax.lt)}


def finished(table: jax.Array, slots: Any, reduction: str, has_initial: bool) -> jax.Array:
    """Turn sums into means, and put zero in the slots that still hold an extreme's identity."""
    if reduction == "mean":
        terms = mean_terms(slots, len(table), has_initial).astype(table.dtype)
        return table / terms if jnp.issubdtype(table.dtype, jnp.floating) else table // terms
    if reduction in ("max", "min") and not has_initial:
        return jnp.where(_counts(slots, len(table)) > 0, table, 0)
    return table


def neutral(reduction: str, dtype: Any) -> Any:
    if reduction not in ("max", "min"):
        return int(reduction == "mul")
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min if reduction == "max" else jnp.iinfo(dtype).max)
    return -jnp.inf if reduction == "max" else jnp.inf


def read(table: jax.Array, slots: jax.Array) -> jax.Array:
    return table.at[slots].get(mode="clip", wrap_negative_indices=False)


def _counts(slots: Any, size: int) -> jax.Array:
    if isinstance(slots, np.ndarray):  # XLA would take seconds to fold the scatter
        return jnp.asarray(np.bincount(slots, minlength=size)[:size, None], jnp.int32)
    return jax.ops.segment_sum(jnp.ones(slots.shape, jnp.int32), slots, size)[:, None]


def mean_terms(slots: jax.Array, size: int, has_initial: bool) -> jax.Array:
    counts = _counts(slots, size)
    return counts + 1 if has_initial else jnp.maximum(counts, 1)


def last_writers(slots: Any, size: int) -> jax.Array:
    """For each slot the last row sent to it, or a negative number."""
    if isinstance(slots, np.ndarray):
        writers = np.full(size + 1, -1, np.int32)
        np.maximum.at(writers, slots, np.arange(len(slots), dtype=np.int32))
        return jnp.asarray(writers[:size])
    return jax.ops.segment_max(jnp.arange(len(slots), dtype=jnp.int32), slots, size)
