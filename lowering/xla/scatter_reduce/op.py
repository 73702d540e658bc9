"""The `scatter_reduce` op as a JAX function: its mark for the importer, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ipusim.ir.ops.lookups import ScatterReduce
from ipusim.lowering.xla.marking import as_op
from ipusim.lowering.xla.rules import rule
from ipusim.lowering.xla.scatter_reduce.rows import (
    accumulation_type,
    last_writers,
    mean_terms,
    read,
)
from ipusim.lowering.xla.scatter_reduce.tensors import Matrices, reduce_tensor, restored


def scatter_reduce_op(*operands: Any, axis: int, size: int, reduction: str) -> Array:
    """The op on `src`, `index` and perhaps `initial`. It stays one op under `jax.grad` too."""
    attrs: dict[str, Any] = {"axis": axis, "size": size, "reduction": reduction}
    return as_op("scatter_reduce", _compiled(**attrs), operands, **attrs)[0]


@rule("scatter_reduce")
def _scatter_reduce(op: ScatterReduce, src: Array, index: Any, *initial: Array) -> list[Array]:
    known_index = index if isinstance(index, np.ndarray) else None
    return _differentiable(known_index, op.attrs)(src, index, *initial)


@functools.lru_cache(maxsize=64)
def _compiled(**attrs: Any) -> Callable[..., list[Array]]:
    return jax.jit(_differentiable(None, attrs))


def _differentiable(known_index: np.ndarray | None, attrs: dict[str, Any]) -> Any:
    @jax.custom_jvp
    def scatter_reduce(src: Array, index: Array, *initial: Array) -> list[Array]:
        return [
            reduce_tensor(src, index if known_index is None else known_index, *initial, **attrs)
        ]

    def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        result = scatter_reduce_op(*primals, **attrs)
        return [result], [_tangent(primals, tangents, result, **attrs)]

    scatter_reduce.defjvp(jvp, symbolic_zeros=True)
    return scatter_reduce


def _tangent(
    primals: Any, tangents: Any, result: Array, axis: int, size: int, reduction: str
) -> Any:
    """A weighted sum, so that JAX's transpose of it is a weighted gather."""
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return np.zeros(result.shape, jax.dtypes.float0)
    src, index, *initial = primals
    matrices = Matrices(src.shape, index.shape, axis, size)
    slots = matrices.slots(jnp.asarray(index))
    wide = accumulation_type(result.dtype, reduction)

    def matrix(tensor: Array) -> Array:
        return matrices.matrix(jnp.asarray(tensor, wide))

    rows, table, start = matrix(src), matrix(result), matrix(initial[0]) if initial else None
    if reduction == "mul" and wide != result.dtype:  # a half product soon underflows
        table = _reduce_matrix(rows, slots, start, len(table), "mul")
    by_row, by_start = _derivatives(rows, slots, start, table, reduction)

    tangent = jnp.zeros_like(table)
    if initial and not isinstance(tangents[2], SymbolicZero):
        tangent = _weighted(matrix(tangents[2]), by_start)
    if not isinstance(tangents[0], SymbolicZero):
        terms = _weighted(matrix(tangents[0]), by_row)
        tangent = tangent.at[slots].add(terms, mode="drop", wrap_negative_indices=False)
    return restored(tangent, result.shape, matrices.form.order).astype(result.dtype)


def _weighted(values: Array, weight: Array | None) -> Array:
    if weight is None:
        return values
    return jnp.where(weight, values, 0) if weight.dtype == jnp.bool_ else values * weight


def _derivatives(
    rows: Array, slots: Array, start: Array | None, table: Array, reduction: str
) -> tuple[Array | None, Array | None]:
    """The derivative of the table by each row and by its initial value. `None` is one."""
    if reduction == "sum":
        return None, None
    if reduction == "mean":
        share = 1 / mean_terms(slots, len(table), start is not None).astype(table.dtype)
        return read(share, slots), share
    if reduction == "none":
        winners = last_writers(slots, len(table))
        won = read(winners, slots) == jnp.arange(len(slots), dtype=winners.dtype)
        return won[:, None], (winners < 0)[:, None]
    if reduction == "mul":
        return _products_of_others(rows, slots, start, table)
    return rows == read(table, slots), None if start is None else start == table


def _products_of_others(
    rows: Array, slots: Array, start: Array | None, table: Array
) -> tuple[Array, Array | None]:
    """A factor's derivative is the product over it; a zero's, the product of the rest."""
    size = len(table)

    def without_zeros(factors: Array) -> Array:
        return jnp.where(factors == 0, 1, factors)

    def beside_a_lone_zero() -> Array:
        zeros = None if start is None else (start == 0).astype(np.int32)
        zeros = _reduce_matrix((rows == 0).astype(np.int32), slots, zeros, size, "sum")
        rest = None if start is None else without_zeros(start)
        return jnp.where(
            zeros == 1, _reduce_matrix(without_zeros(rows), slots, rest, size, "mul"), 0
        )

    # A zero factor leaves a product of zero or NaN, so without one two scatters are saved.
    has_zero = ~jnp.all(jnp.abs(table) > 0)
    rest = jax.lax.cond(has_zero, beside_a_lone_zero, lambda: jnp.zeros_like(table))
    by_row = jnp.where(rows == 0, read(rest, slots), read(table, slots) / without_zeros(rows))
    by_row = jnp.where((slots < size)[:, None], by_row, 0)
    if start is None:
        return by_row, None
    return by_row, jnp.where(start == 0, rest, table / without_zeros(start))


def _reduce_matrix(
    rows: Array, slots: Array, start: Array | None, size: int, reduction: str
) -> Array:
    initial = () if start is None else (start,)
    return scatter_reduce_op(rows, slots[:, None], *initial, axis=0, size=size, reduction=reduction)
