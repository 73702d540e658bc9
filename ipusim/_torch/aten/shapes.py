"""Views, copies and new tensors; and how a write to a view reaches its base."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim._torch.aten.registry import aten
from ipusim.ir.errors import Error

_RESHAPES = (
    "view",
    "_unsafe_view",
    "_reshape_alias",
    "squeeze",
    "unsqueeze",
    "alias",
    "lift_fresh",
)


def inverse_of(
    op: Any, view: Callable[[Array], Array], arguments: Mapping[str, Any]
) -> Callable[[Array, Array], Array]:
    """From a base and the new values of its view, to the new base."""
    name = op.overloadpacket.__name__

    def put(base: Array, new: Array) -> Array:
        if name in _RESHAPES or name == "detach" or "dropout" in name:
            return new.view(base.dtype).reshape(base.shape)
        if name == "slice":
            return slice_scatter(base, new, *list(arguments.values())[1:])
        if name == "select":
            return select_scatter(base, new, arguments["dim"], arguments["index"])
        if name in ("view_as_complex", "view_as_real"):
            return view_as_complex(new) if name == "view_as_real" else view_as_real(new)
        if name in ("t", "transpose"):
            return view(new)
        if name == "permute":
            return new.transpose(np.argsort([dim % base.ndim for dim in arguments["dims"]]))
        places = view(jnp.arange(base.size).reshape(base.shape))
        return base.ravel().at[places].set(new).reshape(base.shape)

    return put


@aten("view")
def reinterpret(x: Array, out: Any, dtype: Any) -> Array:
    return x.view(out.dtype)


@aten(*_RESHAPES, "prims.split_dim", "prims.squeeze", "prims.collapse_view", "prims.view_of")
@aten("clone", "lift_fresh_copy", "_to_copy", "prims.convert_element_type", "prims.clone")
def reshape(x: Array, out: Any, **_: Any) -> Array:
    return x.reshape(out.shape)


@aten("view_as_complex")
def view_as_complex(x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@aten("view_as_real")
def view_as_real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@aten("detach")
def detach(x: Array) -> Array:
    return lax.stop_gradient(x)


@aten("copy")
def copy(src: Array) -> Array:
    return src


@aten("expand")
def expand(x: Array, out: Any, **_: Any) -> Array:
    return jnp.broadcast_to(x, out.shape)


@aten("prims.broadcast_in_dim")
def broadcast_in_dim(x: Array, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, shape, broadcast_dimensions)


@aten("permute")
def permute(x: Array, dims: Sequence[int]) -> Array:
    return x.transpose(dims)


@aten("transpose")
def transpose(x: Array, dim0: int, dim1: int) -> Array:
    return x.swapaxes(dim0, dim1) if x.ndim else x


@aten("t")
def t(x: Array) -> Array:
    return x.T


def _along(dim: int, rank: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % rank), part)


@aten("slice")
def sliced(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@aten("select")
def select(x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@aten("slice_scatter")
def slice_scatter(
    x: Array, src: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, src.astype(x.dtype), start, dim % x.ndim)
    return x.at[_along(dim, x.ndim, slice(start, end, step))].set(src)


@aten("select_scatter")
def select_scatter(x: Array, src: Array, dim: int, index: int) -> Array:
    return slice_scatter(x, jnp.expand_dims(src, dim % x.ndim), dim, index)


@aten("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(x: Array, out: Sequence[Any], dim: int = 0, **_: Any) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(y.shape[dim] for y in out[:-1])), dim)


@aten("unbind")
def unbind(x: Array, dim: int = 0) -> list[Array]:
    return list(jnp.unstack(x, axis=dim))


@aten("diagonal")
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return jnp.diagonal(x, offset, dim1, dim2)


@aten("unfold")
def unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    axis = dimension % x.ndim
    places = np.arange(0, x.shape[axis] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, places, axis), axis + 1, -1)


@aten("as_strided", "prims.as_strided")
def as_strided(
    x: Array,
    torch_arguments: Any,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: Any = None,
) -> Array:
    """It may reach only what `x` itself covers."""

    def addresses(sizes: Sequence[int], strides: Sequence[int], start: int) -> np.ndarray:
        steps = (np.arange(n) * each for n, each in zip(sizes, strides, strict=True))
        return np.asarray(sum(np.ix_(*steps), start))

    source = next(iter(torch_arguments.values()))
    own = addresses(x.shape, source.stride(), source.storage_offset()).ravel()
    wanted = addresses(
        size, stride, source.storage_offset() if storage_offset is None else storage_offset
    )
    if not np.isin(wanted, own).all():
        raise Error("as_strided reaches outside its tensor. Apply it to the base of that view.")
    order = np.argsort(own)
    return x.ravel()[order[np.searchsorted(own, wanted, sorter=order)]]


@aten("cat")
def cat(x: Sequence[Array], out: Any, dim: int = 0) -> Array:
    return jnp.concatenate([part.astype(out.dtype) for part in x if part.size] or x[:1], dim)


@aten("stack")
def stack(x: Sequence[Array], out: Any, dim: int = 0) -> Array:
    return jnp.stack([part.astype(out.dtype) for part in x], dim)


@aten("repeat")
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


@aten("flip", "prims.rev")
def flip(x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, tuple(dims)) if x.ndim else x


@aten("constant_pad_nd")
def pad(x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    ends = [(*pair, 0) for pair in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(ends)) + ends[::-1])


@aten("tril")
def tril(x: Array, diagonal: int = 0) -> Array:
    return jnp.tril(x, diagonal)


@aten("triu")
def triu(x: Array, diagonal: int = 0) -> Array:
    return jnp.triu(x, diagonal)


@aten("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
@aten("empty_strided", "new_empty_strided", "empty_permuted")
def zeros(out: Any, **_: Any) -> Array:
    return jnp.zeros(out.shape, out.dtype)


@aten("ones", "ones_like", "new_ones")
def ones(out: Any, **_: Any) -> Array:
    return jnp.ones(out.shape, out.dtype)


def number_for(value: Any, out: Any) -> Any:
    """A limit of a 64-bit type stands for that of the device's."""
    if not isinstance(value, int | float) or out.dtype.itemsize != 4 or not math.isfinite(value):
        return value
    limits: Any = (np.iinfo if out.dtype.kind in "iu" else np.finfo)(out.dtype)
    return np.clip(np.float64(value), limits.min, limits.max).astype(out.dtype)


@aten("full", "full_like", "new_full")
def full(out: Any, fill_value: Any, **_: Any) -> Array:
    return jnp.full(out.shape, number_for(fill_value, out), out.dtype)


@aten("fill")
def fill(out: Any, value: Any) -> Array:
    return jnp.full(out.shape, number_for(value, out), out.dtype)


@aten("scalar_tensor")
def scalar_tensor(x: Any, out: Any) -> Array:
    return jnp.full((), number_for(x, out), out.dtype)


@aten("arange")
def arange(out: Any, start: Any = 0, step: Any = 1, **_: Any) -> Array:
    counts = lax.iota(np.int32, out.shape[0])
    return counts if (start, step) == (0, 1) else start + counts * step


@aten("prims.iota")
def iota(x: int, start: int, step: int) -> Array:
    return start + lax.iota(np.int32, x) * step
