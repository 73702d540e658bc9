"""`ipusim.scatter_reduce`: checks its arguments and brings them into the form of the IR op."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim.ir.editing import with_entry
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import Shape
from ipusim.ir.ops.lookups import SCATTER_REDUCTIONS
from ipusim.lowering.xla.scatter_reduce.op import scatter_reduce_op


def scatter_reduce(
    src: Any,
    index: Any,
    *,
    size: int | None = None,
    axis: int = 0,
    reduction: str = "sum",
    initial: Any = None,
    group_size: int = 1,
    broadcast_index: bool = True,
) -> jax.Array:
    """Fold each element of `src` into the slot along `axis` that its index names.

    Indices outside `[0, size)` are dropped and get no gradient. Without `initial`, a slot that
    nothing touches is 0, or 1 under "mul". Under "max" and "min" every tie gets the whole gradient.

    Args:
        src: the data, of any rank.
        index: a vector with one index for each slice along `axis`, or one index an element.
        size: the result's length along `axis`. It defaults to that of `initial`, or else to one
            more than the largest index, which must then not be traced.
        reduction: "sum", "mean", "max", "min", "mul", or "none", where the last duplicate wins.
        initial: values that take part in the reduction, as an array like the result or a scalar.
        group_size: above 1, axis 0 of every operand is that many independent scatters.
        broadcast_index: if False, `index` has the rank of `src` and may be smaller, and only the
            corner of `src` that it covers is used, as in `torch.scatter`.
    """
    if reduction not in SCATTER_REDUCTIONS:
        raise Error(f"Unknown reduction {reduction!r}. {suggest(reduction, SCATTER_REDUCTIONS)}")
    src, index = _checked_data(src, reduction), _checked_index(index)
    axis = _whole_number("axis", axis)
    if not -src.ndim <= axis < src.ndim:
        raise Error(f"scatter_reduce: axis {axis} is out of range for data of shape {src.shape}.")
    axis %= src.ndim
    grouped = _check_groups(group_size, axis, src.shape, index.shape)

    if broadcast_index:
        index = index.reshape(_aligned_shape(index.shape, src.shape, axis, grouped))
    else:
        _check_corner(index.shape, src.shape)
        src = src[_corner(index.shape)]

    initial = None if initial is None else jnp.asarray(initial)
    size = _result_length(size, index, initial, axis, src.ndim)
    attrs: dict[str, Any] = {"axis": axis, "size": size, "reduction": reduction}
    if initial is None:
        return scatter_reduce_op(src, index, **attrs)

    shape = with_entry(src.shape, axis, size)
    src, initial = _checked_initial(src, initial, shape, grouped)
    if initial.shape == shape:
        return scatter_reduce_op(src, index, initial, **attrs)
    covered = scatter_reduce_op(src, index, initial[_corner(shape)], **attrs)
    return jax.lax.dynamic_update_slice(initial, covered, (0,) * src.ndim)


def _corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(length) for length in shape)


def _whole_number(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(
            f"scatter_reduce: {name} must be an integer known when tracing, not {value!r}."
        ) from None
    if least is not None and number < least:
        raise Error(f"scatter_reduce: {name} must be at least {least}, not {number}.")
    return number


def _checked_data(src: Any, reduction: str) -> jax.Array:
    src = jnp.asarray(src)
    real = jnp.issubdtype(src.dtype, jnp.floating) or jnp.issubdtype(src.dtype, jnp.integer)
    if not real and not (src.dtype == jnp.bool_ and reduction in ("max", "min", "none")):
        raise Error(
            f"scatter_reduce cannot take the {reduction} of {src.dtype} data. "
            "Cast it to a float or integer type."
        )
    return src


def _checked_index(index: Any) -> Any:
    if not isinstance(index, jax.Array):
        index = np.asarray(index, None if np.size(index) else np.int32)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise Error(f"scatter_reduce: indices must be integers, not {index.dtype}. Cast them.")
    if isinstance(index, np.ndarray) and index.dtype.itemsize == 8:
        # Narrowing would wrap a huge index round into range.
        return np.where(index < 2**31, index.astype(np.int64), -1).clip(-1).astype(np.int32)
    return index


def _check_groups(group_size: int, axis: int, src: Shape, index: Shape) -> bool:
    if _whole_number("group_size", group_size, 1) == 1:
        return False
    if src[0] != group_size or index[:1] != (group_size,):
        raise Error(
            f"scatter_reduce: with group_size={group_size}, axis 0 of every operand must have that "
            f"length, but the data has shape {src} and the index {index}."
        )
    if axis == 0:
        raise Error("scatter_reduce: axis 0 holds the groups. Choose another, such as axis=1.")
    return True


def _aligned_shape(index: Shape, src: Shape, axis: int, grouped: bool) -> Shape:
    """The index's shape at the data's rank."""
    if len(index) > len(src):
        raise Error(f"scatter_reduce: the index {index} has more axes than the data {src}.")
    vector = tuple(n if a == axis or (grouped and a == 0) else 1 for a, n in enumerate(src))
    groups = src[:1] if grouped else ()
    if len(index) == len(groups) + 1:
        aligned = with_entry(vector, axis, index[-1])
    else:
        aligned = index + (1,) * (len(src) - len(index))
    if aligned in (src, vector):
        return aligned
    raise Error(
        f"scatter_reduce: an index of shape {index} does not fit data of shape {src} along axis "
        f"{axis}, and partial broadcasting of indices is not supported. Give one index a slice, "
        f"of shape {(*groups, src[axis])}, or broadcast it to the data's shape, or pass "
        "broadcast_index=False to use only the corner of the data that it covers."
    )


def _check_corner(index: Shape, src: Shape) -> None:
    if len(index) != len(src) or any(map(operator.gt, index, src)):
        raise Error(
            "scatter_reduce: with broadcast_index=False the index needs the data's rank and no "
            f"larger extent, but it has shape {index} and the data {src}."
        )


def _result_length(size: Any, index: Any, initial: jax.Array | None, axis: int, rank: int) -> int:
    if initial is not None and initial.ndim:
        if initial.ndim != rank:
            raise Error(
                f"scatter_reduce: initial must be a scalar or have the data's {rank} axes, "
                f"not shape {initial.shape}."
            )
        if size is not None and _whole_number("size", size) != initial.shape[axis]:
            raise Error(
                f"scatter_reduce: size={size}, but initial has {initial.shape[axis]} slots along "
                f"axis {axis}. Leave size out."
            )
        return initial.shape[axis]
    if size is not None:
        return _whole_number("size", size, 1)
    try:
        return int(np.asarray(index).max(initial=0)) + 1
    except jax.errors.TracerArrayConversionError:
        raise Error(
            "scatter_reduce: shapes are static, and a traced index does not say how many slots "
            "there are. Pass size= or initial=."
        ) from None


def _checked_initial(
    src: jax.Array, initial: jax.Array, shape: Shape, grouped: bool
) -> tuple[jax.Array, jax.Array]:
    """Data and initial values in the result's type: that of `initial`, unless it is a scalar."""
    if not initial.ndim:
        dtype = jnp.result_type(src, initial) if src.dtype.kind in "biu" else src.dtype
        return src.astype(dtype), jnp.full(shape, initial, dtype)
    if any(map(operator.lt, initial.shape, shape)) or (grouped and initial.shape[0] != shape[0]):
        raise Error(
            f"scatter_reduce: initial has shape {initial.shape}, but the data fills {shape}."
        )
    if jnp.issubdtype(src.dtype, jnp.floating) and not jnp.issubdtype(initial.dtype, jnp.floating):
        raise Error(
            f"scatter_reduce: the result has the type of initial, {initial.dtype}, which cannot "
            f"hold {src.dtype} data. Cast one of them."
        )
    return src.astype(initial.dtype), initial
