"""The ops that stand for JAX's primitives. One that has no entry here becomes an opaque op."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Tensor, constant
from ipusim.ir.ops import elementwise
from ipusim.ir.ops.registry import without

# Called with an emitter, the operands and the equation's parameters. It returns None to decline,
# as does a parameter that it does not name, unless that parameter is None.
Translation = Callable[..., Tensor | Sequence[Tensor] | None]
TRANSLATIONS: dict[str, Translation] = {}


def _translates(name: str) -> Callable[[Translation], Translation]:
    return lambda function: TRANSLATIONS.setdefault(name, function)


def ints(values: Any) -> Any:
    """Nested sequences of integers as tuples of Python's."""
    return tuple(map(ints, values)) if isinstance(values, Sequence | np.ndarray) else int(values)


def _renamed(name: str, kind: str, fixed: dict[str, Any] | None = None, **attrs: str) -> None:
    """An op whose integer attributes are the primitive's parameters under other names."""

    def translate(e: Emitter, *operands: Tensor, **params: Any) -> Tensor | None:
        if params.keys() != set(attrs.values()):
            return None
        values = {attr: ints(params[param]) for attr, param in attrs.items()}
        return e.op(kind, *operands, **values, **(fixed or {}))

    TRANSLATIONS[name] = translate


for _kind in (*elementwise.UNARY, *elementwise.BINARY, *elementwise.COMPARISONS):
    _renamed(_kind, _kind)
for _kind in ("is_finite", "pow", "clamp", "stop_gradient"):
    _renamed(_kind, _kind)
_renamed("add_any", "add")
_renamed("select_n", "select")
_renamed("integer_pow", "integer_pow", exponent="y")
_renamed("transpose", "transpose", permutation="permutation")
_renamed("broadcast_in_dim", "broadcast", shape="shape", axes="broadcast_dimensions")
_renamed("rev", "reverse", axes="dimensions")
_renamed("concatenate", "concat", axis="dimension")
_renamed("pad", "pad", padding="padding_config")
_renamed("dynamic_slice", "dynamic_slice", sizes="slice_sizes")
_renamed("dynamic_update_slice", "dynamic_update")

_WINDOW = {"window": "window_dimensions", "strides": "window_strides", "padding": "padding"}
_DILATIONS = {"input_dilation": "base_dilation", "window_dilation": "window_dilation"}
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
for _name, _kind in _REDUCTIONS.items():
    _renamed(f"reduce_{_name}", "reduce", {"op": _kind}, axes="axes")
for _name in ("sum", "max", "min"):
    _renamed(f"reduce_window_{_name}", "pool", {"op": _REDUCTIONS[_name]}, **_WINDOW, **_DILATIONS)


@_translates("copy")
def _copy(e: Emitter, x: Tensor) -> Tensor:
    return x


@_translates("name")
def _name_tensor(e: Emitter, x: Tensor, *, name: str) -> Tensor:
    named = e.op("identity", x)
    named.name = name
    return named


@_translates("one_minus_square")
def _one_minus_square(e: Emitter, x: Tensor) -> Tensor:
    one = constant(1, x.dtype)
    return e.op("mul", e.op("add", one, x), e.op("sub", one, x))


@_translates("round")
def _round(e: Emitter, x: Tensor, *, rounding_method: Any) -> Tensor:
    return e.op("round", x, to_even=rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN)


@_translates("convert_element_type")
def _convert(e: Emitter, x: Tensor, *, new_dtype: np.dtype, weak_type: bool) -> Tensor:
    return e.cast(x, new_dtype)


@_translates("reshape")
def _reshape(e: Emitter, x: Tensor, *, new_sizes: Any, dimensions: Any = None) -> Tensor:
    if dimensions is not None:
        x = e.op("transpose", x, permutation=ints(dimensions))
    return e.reshape(x, ints(new_sizes))


@_translates("squeeze")
def _squeeze(e: Emitter, x: Tensor, *, dimensions: Any) -> Tensor:
    return e.reshape(x, without(x.shape, dimensions))


@_translates("slice")
def _slice(
    e: Emitter, x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any = None
) -> Tensor:
    steps = ints(strides or (1,) * x.rank)
    return e.op("slice", x, starts=ints(start_indices), stops=ints(limit_indices), steps=steps)


@_translates("split")
def _split(e: Emitter, x: Tensor, *, sizes: Any, axis: int) -> list[Tensor]:
    stops = ints(np.cumsum(sizes))
    return [e.slice_axis(x, axis, a, b) for a, b in zip((0, *stops), stops, strict=False)]


@_translates("unstack")
def _unstack(e: Emitter, x: Tensor, *, axis: int) -> list[Tensor]:
    rows = _split(e, x, sizes=[1] * x.shape[axis], axis=axis)
    return [e.reshape(row, without(x.shape, (axis,))) for row in rows]  # type: ignore[union-attr]


@_translates("stack")
def _stack(e: Emitter, *parts: Tensor, axis: int) -> Tensor:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return e.op("concat", *(e.reshape(part, shape) for part in parts), axis=int(axis))


@_translates("tile")
def _tile(e: Emitter, x: Tensor, *, reps: Any) -> Tensor:
    pairs = list(zip(ints(reps), x.shape, strict=True))
    axes = tuple(range(1, 2 * x.rank, 2))
    repeated = e.op("broadcast", x, shape=sum(pairs, ()), axes=axes)
    return e.reshape(repeated, [math.prod(pair) for pair in pairs])


@_translates("iota")
def _iota(e: Emitter, *, dtype: np.dtype, shape: Any, dimension: int) -> Tensor:
    return e.op("iota", shape=ints(shape), dtype=np.dtype(dtype), axis=int(dimension))


def _arg_reduce(combine: str) -> Translation:
    def translate(e: Emitter, x: Tensor, *, axes: Any, index_dtype: np.dtype) -> Tensor:
        return e.op("arg_reduce", x, axis=int(axes[0]), op=combine, dtype=np.dtype(index_dtype))

    return translate


TRANSLATIONS.update(argmax=_arg_reduce("max"), argmin=_arg_reduce("min"))


def _result_type(lhs: Tensor, rhs: Tensor, preferred: Any) -> np.dtype | None:
    if preferred is None or preferred == lhs.dtype == rhs.dtype:
        return None
    return np.dtype(preferred)


def _precision(precision: Any) -> Any:
    """A pair of precisions by name, which can be printed and stored."""
    is_pair = isinstance(precision, tuple) and all(isinstance(p, lax.Precision) for p in precision)
    return tuple(p.name.lower() for p in precision) if is_pair else precision


@_translates("dot_general")
def _dot_general(
    e: Emitter,
    lhs: Tensor,
    rhs: Tensor,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    contract, batch = ints(dimension_numbers)
    dtype = _result_type(lhs, rhs, preferred_element_type)
    return e.op(
        "matmul",
        lhs,
        rhs,
        contract=contract,
        batch=batch,
        dtype=dtype,
        precision=_precision(precision),
    )


@_translates("conv_general_dilated")
def _conv(
    e: Emitter,
    lhs: Tensor,
    rhs: Tensor,
    *,
    dimension_numbers: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Tensor:
    return e.op(
        "conv",
        lhs,
        rhs,
        **{key: ints(spec) for key, spec in dimension_numbers._asdict().items()},
        strides=ints(window_strides),
        padding=ints(padding),
        lhs_dilation=ints(lhs_dilation),
        rhs_dilation=ints(rhs_dilation),
        feature_groups=int(feature_group_count),
        batch_groups=int(batch_group_count),
        dtype=_result_type(lhs, rhs, preferred_element_type),
        precision=_precision(precision),
    )


@_translates("select_and_scatter_add")
def _pool_grad(e: Emitter, *operands: Tensor, select_prim: Any, **params: Any) -> Tensor | None:
    combine = {"ge": "max", "le": "min"}.get(select_prim.name)
    window = {attr: ints(params[param]) for attr, param in _WINDOW.items()}
    return e.op("pool_grad", *operands, op=combine, **window) if combine else None


def _indexing(dimension_numbers: Any, mode: Any) -> dict[str, Any] | None:
    spelling = {"CLIP": "clip", "FILL_OR_DROP": "fill", "PROMISE_IN_BOUNDS": "promise_in_bounds"}
    if mode.name not in spelling:
        return None
    axes = {key: ints(value) for key, value in dimension_numbers._asdict().items()}
    return {**axes, "mode": spelling[mode.name]}


@_translates("gather")
def _gather(
    e: Emitter, *operands: Tensor, dimension_numbers: Any, mode: Any, slice_sizes: Any, **hints: Any
) -> Tensor | None:
    attrs = _indexing(dimension_numbers, mode)
    return (
        e.op("gather", *operands, slice_sizes=ints(slice_sizes), **attrs, **hints)
        if attrs
        else None
    )


def _scatter(combine: str) -> Translation:
    def translate(
        e: Emitter,
        *operands: Tensor,
        dimension_numbers: Any,
        mode: Any,
        update_consts: Any,
        update_jaxpr: Any = None,
        **hints: Any,
    ) -> Tensor | None:
        attrs = _indexing(dimension_numbers, mode)
        applies_a_function = combine == "set" and update_jaxpr is not None
        if not attrs or applies_a_function:
            return None
        return e.op("scatter", *operands, op=combine, **attrs, **hints)

    return translate


TRANSLATIONS["scatter"] = _scatter("set")
TRANSLATIONS.update({f"scatter-{op}": _scatter(op) for op in ("add", "sub", "mul", "max", "min")})


@_translates("ipusim_op")
def _marked(
    e: Emitter, *operands: Tensor, kind: str, function: Any, results: Any, attrs: Any
) -> list[Tensor]:
    extra = {"function": function, "results": results} if kind == "opaque" else {}
    return e.emit(kind, operands, **dict(attrs), **extra).outputs
