"""Scatter-reduce of the rows of a matrix into a table, and its derivative.

`slots` gives each row its row of the table. A row whose slot equals the table's size is dropped.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim.lowering.xla.scatter_reduce import buckets

_ACCUMULATING = ("sum", "mean", "mul")


def reduce_rows(
    rows: jax.Array, slots: Any, initial: jax.Array | None, size: int, reduction: str
) -> jax.Array:
    """Slots that come as a NumPy array are known ahead, which may allow a faster way."""
    wide = _accumulation_type(rows.dtype, reduction)
    start = None if initial is None else initial.astype(wide)
    fold = _reduce
    known = isinstance(slots, np.ndarray) and reduction in ("max", "min")
    if known and buckets.pays_off(*rows.shape):
        fold = _differentiable(
            lambda x, _, start, size, how: buckets.extreme_rows(x, slots, start, size, how)
        )
    return fold(rows.astype(wide), jnp.asarray(slots), start, size, reduction).astype(rows.dtype)


def _accumulation_type(dtype: Any, reduction: str) -> Any:
    if dtype.itemsize >= 4:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.float32 if reduction in _ACCUMULATING or dtype.itemsize == 1 else dtype
    return jnp.int32 if reduction == "mean" or dtype == jnp.bool_ else dtype


def _differentiable(fold: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    function = jax.custom_jvp(fold, nondiff_argnums=(3, 4))
    function.defjvp(lambda *arguments: _jvp(function, *arguments), symbolic_zeros=True)
    return function


@_differentiable
def _reduce(
    rows: jax.Array, slots: jax.Array, initial: jax.Array | None, size: int, reduction: str
) -> jax.Array:
    if reduction == "none":
        winners = _last_writers(slots, size)[:, None]
        written = _read(rows, jnp.maximum(winners[:, 0], 0)) if len(rows) else 0
        return jnp.where(winners >= 0, written, 0 if initial is None else initial)

    start = initial
    if start is None:
        start = jnp.full((size, rows.shape[1]), _neutral(reduction, rows.dtype), rows.dtype)
    at = start.at[slots]
    fold = {"sum": at.add, "mean": at.add, "mul": at.multiply, "max": at.max, "min": at.min}
    table = fold[reduction](rows, mode="drop", wrap_negative_indices=False)
    if reduction == "mean":
        terms = _terms(slots, size, initial is not None).astype(table.dtype)
        return table / terms if jnp.issubdtype(table.dtype, jnp.floating) else table // terms
    if reduction in ("max", "min") and initial is None:
        return jnp.where(_counts(slots, size) > 0, table, 0)
    return table


def _jvp(
    fold: Callable[..., jax.Array], size: int, reduction: str, primals: Any, tangents: Any
) -> Any:
    """The tangent is a weighted sum, so that JAX's transpose of it is a weighted gather."""
    rows, slots, initial = primals
    table = fold(rows, slots, initial, size, reduction)
    row_weight, initial_weight = derivative_weights(rows, slots, initial, table, reduction)
    row_tangent, _, initial_tangent = tangents

    def varies(tangent: Any) -> bool:
        return tangent is not None and not isinstance(tangent, jax.custom_derivatives.SymbolicZero)

    tangent = jnp.zeros_like(table)
    if varies(initial_tangent):
        tangent = weighted(initial_tangent, initial_weight)
    if varies(row_tangent):
        terms = weighted(row_tangent, row_weight)
        tangent = tangent.at[slots].add(terms, mode="drop", wrap_negative_indices=False)
    return table, tangent


def weighted(values: jax.Array, weight: jax.Array | None) -> jax.Array:
    if weight is None:
        return values
    return jnp.where(weight, values, 0) if weight.dtype == jnp.bool_ else values * weight


def derivative_weights(
    rows: jax.Array, slots: jax.Array, initial: jax.Array | None, table: jax.Array, reduction: str
) -> tuple[jax.Array | None, jax.Array | None]:
    """The derivative of the table by each row and by its initial value. `None` is one."""
    size = len(table)
    if reduction == "sum":
        return None, None
    if reduction == "mean":
        share = 1 / _terms(slots, size, initial is not None).astype(table.dtype)
        return _read(share, slots), share
    if reduction == "none":
        winners = _last_writers(slots, size)
        won = _read(winners, slots) == jnp.arange(len(slots), dtype=winners.dtype)
        return won[:, None], (winners < 0)[:, None]
    if reduction == "mul":
        return _products_of_others(rows, slots, initial, table)
    return rows == _read(table, slots), None if initial is None else initial == table


def _products_of_others(
    rows: jax.Array, slots: jax.Array, initial: jax.Array | None, table: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """A factor's derivative is the product over it; a zero's, the product of the rest."""
    size = len(table)

    def without_zeros(factors: jax.Array) -> jax.Array:
        return jnp.where(factors == 0, 1, factors)

    def beside_a_lone_zero() -> jax.Array:
        zeros = None if initial is None else (initial == 0).astype(rows.dtype)
        zeros = _reduce((rows == 0).astype(rows.dtype), slots, zeros, size, "sum")
        rest = None if initial is None else without_zeros(initial)
        return jnp.where(zeros == 1, _reduce(without_zeros(rows), slots, rest, size, "mul"), 0)

    # A zero factor leaves a product of zero or NaN, so without one two scatters are saved.
    has_zero = ~jnp.all(jnp.abs(table) > 0)
    rest = jax.lax.cond(has_zero, beside_a_lone_zero, lambda: jnp.zeros_like(table))
    by_row = jnp.where(rows == 0, _read(rest, slots), _read(table, slots) / without_zeros(rows))
    by_row = jnp.where((slots < size)[:, None], by_row, 0)
    if initial is None:
        return by_row, None
    return by_row, jnp.where(initial == 0, rest, table / without_zeros(initial))


def _neutral(reduction: str, dtype: Any) -> Any:
    if reduction not in ("max", "min"):
        return int(reduction == "mul")
    if jnp.issubdtype(dtype, jnp.floating):
        return -jnp.inf if reduction == "max" else jnp.inf
    return dtype.type(jnp.iinfo(dtype).min if reduction == "max" else jnp.iinfo(dtype).max)


def _read(table: jax.Array, slots: jax.Array) -> jax.Array:
    return table.at[slots].get(mode="clip", wrap_negative_indices=False)


def _counts(slots: jax.Array, size: int) -> jax.Array:
    return jax.ops.segment_sum(jnp.ones(slots.shape, jnp.int32), slots, size)[:, None]


def _terms(slots: jax.Array, size: int, has_initial: bool) -> jax.Array:
    counts = _counts(slots, size)
    return counts + 1 if has_initial else jnp.maximum(counts, 1)


def _last_writers(slots: jax.Array, size: int) -> jax.Array:
    """For each slot the last row sent to it, or a negative number."""
    return jax.ops.segment_max(jnp.arange(len(slots), dtype=jnp.int32), slots, size)
