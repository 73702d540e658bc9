"""JAX values as the IR holds them: plain arrays, with no key types and no weak types."""

from typing import Any

import jax
import numpy as np
from jax import lax

from ipusim.ir.graph import Spec
from ipusim.lowering.xla import compat


def spec_of(aval: Any) -> Spec:
    if not hasattr(aval, "dtype"):  # a token
        return Spec((0,), np.dtype(bool))
    shape = tuple(map(int, aval.shape))
    if compat.is_key(aval.dtype):
        words = compat.key_data_spec(aval.dtype)
        return Spec(shape + words.shape, words.dtype)
    return Spec(shape, aval.dtype)


def to_ir(x: Any) -> Any:
    aval = jax.typeof(x)
    dtype = getattr(aval, "dtype", None)
    if dtype is not None and compat.is_key(dtype):
        return jax.random.key_data(x)
    weak = isinstance(aval, jax.core.ShapedArray) and aval.weak_type
    return lax.convert_element_type(x, aval.dtype) if weak else x


def from_ir(x: Any, aval: Any) -> Any:
    """The value of type `aval` that `x` stands for."""
    if not isinstance(aval, jax.core.ShapedArray | jax.ShapeDtypeStruct):
        return x
    if compat.is_key(aval.dtype):
        return compat.wrap_key(x, aval.dtype)
    return compat.weaken(x) if aval.weak_type else x


def abstract(spec: Spec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype))


def leaf_names(tree: Any, prefix: str = "") -> list[str]:
    """A distinct name for each leaf: its path, joined by "/"."""
    names: dict[str, None] = {}
    for path, _ in jax.tree.leaves_with_path(tree):
        parts = [prefix, jax.tree_util.keystr(path, simple=True, separator="/")]
        name = "/".join(part for part in parts if part) or "value"
        while name in names:
            name += "'"
        names[name] = None
    return list(names)
