"""What flows along the edges of an ONNX graph, and how its types meet JAX's.

A tensor is a NumPy array while it is known on the host, where 64-bit types are real, and a JAX
array once it is on the device, where they are narrowed. A sequence is a list of tensors, and an
empty optional is None.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ipusim.ir.errors import Error
from ipusim.ir.graph import is_float

Tensor: TypeAlias = Any
Value: TypeAlias = Any


def on_host(value: Value) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def numpy_dtype(element_type: int) -> np.dtype:
    """The NumPy type of an ONNX `TensorProto.DataType`."""
    if element_type == onnx.TensorProto.STRING:
        raise Error("an IPU has no string type")
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise Error(f"{element_type} is not an ONNX element type") from None


def device_dtype(dtype: Any) -> np.dtype:
    """The type that holds `dtype` on the device: 32 bits for 64, unless JAX is in 64-bit mode."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def convert(array: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    """`array` as `dtype`. Floats are rounded, but an integer that would change is an error."""
    if array.dtype == dtype:
        return array
    if is_integer(dtype) and array.size:
        limits = jnp.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise Error(
                    f"{what} holds {extreme}, which does not survive narrowing from {array.dtype} "
                    f"to {dtype}: it must lie between {limits.min} and {limits.max}"
                )
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def narrow(value: Value, what: str = "a constant") -> Value:
    """`value` with its host tensors in the types that the device has."""
    if isinstance(value, list):
        return [narrow(item, what) for item in value]
    return convert(value, device_dtype(value.dtype), what) if on_host(value) else value


def widened(x: Tensor) -> Tensor:
    """`x` in a type that is safe to accumulate in: float32 for the shorter floats."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def extreme_value(dtype: Any, *, highest: bool) -> np.ndarray:
    """The identity of a minimum (`highest`) or of a maximum."""
    if dtype == np.bool_:
        return np.array(highest)
    if is_integer(dtype):
        return np.array(jnp.iinfo(dtype).max if highest else jnp.iinfo(dtype).min, dtype)
    return np.array(np.inf if highest else -np.inf, dtype)


def normalize_axis(axis: Any, rank: int) -> int:
    index = int(np.asarray(axis).item())
    if not -rank <= index < rank:
        raise Error(f"axis {index} is out of range for {rank} dimensions")
    return index % rank


def ints(values: Any) -> list[int]:
    """An attribute or a host operand as a flat list of Python integers."""
    return [int(value) for value in np.ravel(values)]


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along `axis` of a tensor with `rank` axes."""
    return x.reshape([x.size if each == axis else 1 for each in range(rank)])


def describe_value(value: Value) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
