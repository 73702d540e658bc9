"""The JAX rule of each op that is a plain function of its operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.graph import Op, is_float
from ipusim.ir.ops import elementwise, movement
from ipusim.ir.ops.compute import ArgReduction, Matmul, Reduction
from ipusim.ir.ops.elementwise import Cast, IntegerPow, Round
from ipusim.ir.ops.lookups import Gather, Scatter
from ipusim.ir.ops.opaque import Opaque
from ipusim.lowering.xla.compat import fence

# Called with the op and the values of its operands; returns one array, or one for each result.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def apply(function: Rule, op: Op, operands: Sequence[Any]) -> Sequence[Array]:
    results = function(op, *operands)
    return results if isinstance(results, list | tuple) else [results]


_LAX_SPELLINGS = {kind: f"bitwise_{kind}" for kind in ("and", "or", "xor", "not")}


@rule(*elementwise.UNARY, *elementwise.BINARY, *elementwise.COMPARISONS)
@rule("is_finite", "pow", "stop_gradient")
def _as_in_lax(op: Op, *operands: Array) -> Array:
    return getattr(lax, _LAX_SPELLINGS.get(op.kind, op.kind))(*operands)


@rule("round")
def _round(op: Round, x: Array) -> Array:
    methods = lax.RoundingMethod
    return lax.round(x, methods.TO_NEAREST_EVEN if op.to_even else methods.AWAY_FROM_ZERO)


@rule("integer_pow")
def _integer_pow(op: IntegerPow, x: Array) -> Array:
    return lax.integer_pow(x, op.exponent)


def _stretched(operands: Sequence[Array], keep_scalars: Sequence[int]) -> list[Array]:
    shape = np.broadcast_shapes(*map(np.shape, operands))
    return [
        x if position in keep_scalars and not np.ndim(x) else jnp.broadcast_to(x, shape)
        for position, x in enumerate(operands)
    ]


@rule("select")
def _select(op: Op, *operands: Array) -> Array:
    return lax.select_n(*_stretched(operands, keep_scalars=[0]))


@rule("clamp")
def _clamp(op: Op, *operands: Array) -> Array:
    return lax.clamp(*_stretched(operands, keep_scalars=[0, 2]))


@rule("cast")
def _cast(op: Cast, x: Array) -> Array:
    return lax.convert_element_type(x, jax.dtypes.canonicalize_dtype(op.dtype))


@rule("identity", "ipu_copy", "tile_copy", "sharding")
def _unchanged(op: Op, *operands: Array) -> Sequence[Array]:
    return operands


@rule("reshape")
def _reshape(op: movement.Reshape, x: Array) -> Array:
    return lax.reshape(x, op.shape)


@rule("transpose")
def _transpose(op: movement.Transpose, x: Array) -> Array:
    return lax.transpose(x, op.permutation)


@rule("broadcast")
def _broadcast(op: movement.Broadcast, x: Array) -> Array:
    axes = op.axes
    if list(axes) != sorted(axes):
        x = lax.transpose(x, np.argsort(axes).tolist())
    return lax.broadcast_in_dim(x, op.shape, sorted(axes))


@rule("slice")
def _slice(op: movement.Slice, x: Array) -> Array:
    steps = op.steps
    return lax.slice(x, op.starts, op.stops, None if set(steps) <= {1} else steps)


@rule("reverse")
def _reverse(op: movement.Reverse, x: Array) -> Array:
    return lax.rev(x, op.axes)


@rule("concat")
def _concat(op: movement.Concat, *parts: Array) -> Array:
    return lax.concatenate(parts, op.axis)


@rule("pad")
def _pad(op: movement.Pad, x: Array, value: Array) -> Array:
    return lax.pad(x, value, op.padding)


def _one_type(starts: Sequence[Array]) -> Sequence[Array]:
    if len({start.dtype for start in starts}) <= 1:
        return starts
    return [lax.convert_element_type(start, np.int32) for start in starts]


@rule("dynamic_slice")
def _dynamic_slice(op: movement.DynamicSlice, x: Array, *starts: Array) -> Array:
    return lax.dynamic_slice(x, _one_type(starts), op.sizes, allow_negative_indices=False)


@rule("dynamic_update")
def _dynamic_update(op: Op, x: Array, patch: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(x, patch, _one_type(starts), allow_negative_indices=False)


@rule("iota")
def _iota(op: movement.Iota) -> Array:
    return lax.broadcasted_iota(op.dtype, op.shape, op.axis)


REDUCERS: dict[str, Callable[..., Array]] = {
    "add": lax.reduce_sum,
    "mul": lax.reduce_prod,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
    "log_add": jax.nn.logsumexp,
    "and": lax.reduce_and,
    "or": lax.reduce_or,
}


@rule("reduce")
def _reduce(op: Reduction, x: Array) -> Array:
    combine, axes = op.op, op.axes
    if combine == "square_add":
        x, combine = lax.square(x), "add"
    if combine in ("add", "mul") and is_float(x.dtype) and x.dtype.itemsize == 2:
        # Halves accumulate in float, on an IPU as in jax.numpy.
        return REDUCERS[combine](x.astype(np.float32), axes).astype(x.dtype)
    return REDUCERS[combine](x, axes)


@rule("arg_reduce")
def _arg_reduce(op: ArgReduction, x: Array) -> Array:
    choose = lax.argmax if op.op == "max" else lax.argmin
    return choose(x, op.axis, op.dtype)


_FEW_ROWS, _LARGE_MATRIX = 32, 2**16


@rule("matmul")
def _matmul(op: Matmul, lhs: Array, rhs: Array) -> Array:
    contract, batch = op.contract, op.batch
    count = len(contract[0])
    if count > 1 and not batch[0] and contract[0] == contract[1] == tuple(range(count)):
        # A weight gradient. XLA would copy an operand transposed to join the summed axes itself.
        lhs, rhs = (lax.collapse(x, 0, count) for x in (lhs, rhs))
        contract = ((0,), (0,))
    is_outer = contract == ((0,), (0,)) and np.ndim(lhs) == np.ndim(rhs) == 2
    if is_outer and len(lhs) <= _FEW_ROWS and op.output.size >= _LARGE_MATRIX:
        # For a few rows, the copy and XLA's plain kernel beat its kernel for a transposed operand.
        lhs, contract = fence([jnp.transpose(lhs)])[0], ((1,), (0,))
    return lax.dot_general(lhs, rhs, (contract, batch), op.precision, op.dtype)


def _index_hints(op: Gather | Scatter) -> dict[str, Any]:
    return {key: op.attrs[key] for key in ("mode", "unique_indices", "indices_are_sorted")}


def lookup_axes(op: Gather | Scatter) -> Any:
    numbers = lax.GatherDimensionNumbers if isinstance(op, Gather) else lax.ScatterDimensionNumbers
    return numbers(*(op.attrs[key] for key in numbers._fields))


@rule("gather")
def _gather(op: Gather, table: Array, indices: Array) -> Array:
    hints = _index_hints(op) | {"fill_value": op.fill_value}
    return lax.gather(table, indices, lookup_axes(op), op.slice_sizes, **hints)


@rule("scatter")
def _scatter(op: Scatter, table: Array, indices: Array, updates: Array) -> Array:
    scatter = getattr(lax, "scatter" if op.op == "set" else f"scatter_{op.op}")
    return scatter(table, indices, updates, lookup_axes(op), **_index_hints(op))


@rule("opaque")
def _opaque(op: Opaque, *operands: Array) -> Sequence[Array]:
    return op.function(*operands)
