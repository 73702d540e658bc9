"""The inputs and outputs of a model: what it declares, and what the user hands over."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import onnx

from ipusim._operators import limits
from ipusim._operators.node import check_shape
from ipusim._operators.values import Tensor, Value, convert, is_integer, numpy_dtype
from ipusim.ir.errors import Error, suggest
from ipusim.ir.graph import is_float

Dimension = int | str | None
"""A size, the name of a symbolic one, or None for one that is free."""

_NOT_NAMES = ("", "?", "None", "*", "-1")


@dataclass(frozen=True)
class Port:
    """An input or output as the model declares it. What it leaves open is None."""

    name: str
    dtype: np.dtype | None
    shape: tuple[Dimension, ...] | None
    is_sequence: bool = False
    is_optional: bool = False

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if s is None else s for s in self.shape]
        tensor = f"{self.dtype or 'any'}[{', '.join(map(str, sizes))}]"
        wrapping = "optional " * self.is_optional + "sequence of " * self.is_sequence
        return f"{self.name}: {wrapping}{tensor}"


def read_port(info: onnx.ValueInfoProto, role: str) -> Port:
    declared = info.type
    if is_optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if is_sequence := declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    try:
        if (kind := declared.WhichOneof("value")) not in ("tensor_type", None):
            raise Error(f"an IPU has no {kind.replace('_', ' ')}")
        tensor = declared.tensor_type
        dtype = numpy_dtype(tensor.elem_type) if tensor.elem_type else None
    except Error as error:
        raise Error(f"{role} {info.name!r} is not supported: {error}") from None
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(info.name, dtype, shape, is_sequence, is_optional)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in _NOT_NAMES else str(dimension.dim_param)


def bind_shapes(ports: Sequence[Port], shapes: Mapping[str, Any]) -> list[Port]:
    """Fixes dimensions from `shapes`, which maps inputs to shapes and symbolic names to sizes.

    Exporters use one name for different sizes, so the shape of one input binds no other.
    """
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes maps input names to shapes, as in {{'x': (8, 128)}}, not {shapes!r}")
    by_name = {port.name: port for port in ports}
    symbols = {size for port in ports for size in port.shape or () if isinstance(size, str)}
    sizes: dict[Dimension, int] = {}
    whole: dict[str, tuple[int, ...]] = {}
    for name, value in shapes.items():
        if name in symbols and _is_size(value):
            sizes[name] = int(value)
        elif name not in by_name:
            raise Error(f"The model has no input {name!r}. {suggest(name, [*by_name, *symbols])}")
        elif not isinstance(value, Sequence | np.ndarray) or not all(map(_is_size, value)):
            raise Error(
                f"The shape of {name!r} must be whole numbers, none negative, not {value!r}"
            )
        else:
            whole[name] = tuple(map(int, value))
    for name, shape in whole.items():
        _match(by_name[name], shape)
    return [
        replace(port, shape=whole[port.name]) if port.name in whole else _with_sizes(port, sizes)
        for port in ports
    ]


def with_likely_sizes(declared: Sequence[Port], bound: Sequence[Port]) -> list[Port]:
    """`bound`, where a name that is still open takes the one size that other inputs give it."""
    found: dict[str, set[int]] = defaultdict(set)
    for before, after in zip(declared, bound, strict=True):
        for name, size in zip(before.shape or (), after.shape or (), strict=False):
            if isinstance(name, str) and isinstance(size, int):
                found[name].add(size)
    sizes: dict[Dimension, int] = {
        name: min(each) for name, each in found.items() if len(each) == 1
    }
    return [_with_sizes(port, sizes) for port in bound]


def _with_sizes(port: Port, sizes: Mapping[Dimension, int]) -> Port:
    return replace(port, shape=port.shape and tuple(sizes.get(size, size) for size in port.shape))


def batch_axes_of(
    ports: Sequence[Port], stated: Mapping[str, int | None] | None
) -> dict[str, int | None]:
    """What the user has stated, or else the axes that the model itself names as its batch."""
    if stated is None:
        named = (
            (port.name, axis, size) for port in ports for axis, size in enumerate(port.shape or ())
        )
        return {
            name: axis for name, axis, size in reversed(list(named)) if "batch" in str(size).lower()
        }
    if not isinstance(stated, Mapping):
        raise Error(f"batch_axes maps input names to axes, as in {{'x': 1}}, not {stated!r}")
    by_name = {port.name: port for port in ports}
    for name, axis in stated.items():
        if name not in by_name:
            raise Error(f"The model has no input {name!r}. {suggest(name, by_name)}")
        shape = by_name[name].shape
        if axis is not None and not (_is_size(axis) and (shape is None or axis < len(shape))):
            raise Error(f"batch_axes gives the axis {axis!r} to {by_name[name]}, which lacks it")
    return dict(stated)


def _is_size(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 0)


def _match(port: Port, shape: tuple[int, ...]) -> None:
    check_shape(shape)
    if port.shape is None:
        return
    problem = f"Input {port.name!r} has the shape {shape}, but the model takes {port}"
    if len(shape) != len(port.shape):
        raise Error(problem)
    for size, declared in zip(shape, port.shape, strict=True):
        if isinstance(declared, int) and size != declared:
            raise Error(problem)


def placeholder(port: Port) -> jax.ShapeDtypeStruct:
    """What stands for an input in a report, if the model and `shapes` say enough about it."""
    if port.is_sequence or port.dtype is None:
        raise Error(f"The input {port} is not known well enough without example inputs")
    if port.shape is None or not all(isinstance(size, int) for size in port.shape):
        example = tuple(size if isinstance(size, int) else 1 for size in port.shape or [1])
        raise Error(
            f"The input {port} has an unbound dimension. Give its shape, as in "
            f"shapes={{{port.name!r}: {example}}}, or run the model first"
        )
    check_shape(port.shape)  # type: ignore[arg-type]
    return jax.ShapeDtypeStruct(port.shape, port.dtype)


def summarise(values: Mapping[str, Value]) -> dict[str, Value]:
    """Enough of a run's inputs to report on it later, without keeping large arrays alive."""

    def summary(x: np.ndarray) -> Any:
        small = x.size <= limits.PER_VALUE_ELEMENTS
        return x.copy() if small else jax.ShapeDtypeStruct(x.shape, x.dtype)

    return {name: jax.tree.map(summary, value) for name, value in values.items()}


def accept(ports: Sequence[Port], defaults: Sequence[Port], given: Any) -> dict[str, Value]:
    """The user's inputs in their declared types. `defaults` are inputs that may be left out."""
    known = {port.name: port for port in (*ports, *defaults)}
    if not isinstance(given, Mapping):
        raise Error(
            f"Inputs are a dictionary from name to array, not a {type(given).__name__}. "
            f"The model takes: {'; '.join(map(str, ports))}"
        )
    for name in given:
        if name not in known:
            raise Error(f"The model has no input {name!r}. {suggest(name, known)}")
    if missing := [p for p in ports if given.get(p.name) is None and not p.is_optional]:
        raise Error(f"Inputs are missing: {'; '.join(map(str, missing))}")
    values: dict[str, Value] = {}
    for port in (*ports, *(port for port in defaults if given.get(port.name) is not None)):
        value = given.get(port.name)
        if value is None:
            values[port.name] = None
        elif not port.is_sequence:
            values[port.name] = _tensor(port, value)
        elif isinstance(value, list | tuple):
            values[port.name] = [_tensor(port, item) for item in value]
        else:
            raise Error(f"Input {port.name!r} is a sequence, so it must be a list of arrays")
    return values


def _tensor(port: Port, value: Any) -> Tensor:
    what = f"Input {port.name!r}"
    if isinstance(value, jax.core.Tracer):
        raise Error(f"{what} is being traced by JAX, and a loaded model runs on real arrays")
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    try:
        array = value if isinstance(value, jax.ShapeDtypeStruct) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"{what} is not an array: {error}") from None
    found = np.dtype(array.dtype).newbyteorder("=") if array.dtype.kind != "V" else array.dtype
    dtype = port.dtype or found
    written_out = not hasattr(value, "dtype") and (is_integer(found) or not array.size)
    if not _kind(found) or (_kind(found) != _kind(dtype) and not written_out):
        raise Error(f"{what} has the type {found}, but the model takes {port}")
    _match(port, tuple(array.shape))
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, dtype)
    return convert(array, dtype, what)


def _kind(dtype: np.dtype) -> str | None:
    if dtype.kind in "bc":
        return dtype.kind
    return "float" if is_float(dtype) else "integer" if is_integer(dtype) else None
