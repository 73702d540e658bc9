"""ONNX's type constraints, applied to the values that reach a node."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx

from ipusim._operators.values import Value, describe_value, device_dtype, numpy_dtype, on_host
from ipusim.ir.errors import Error


def check_input_types(schema: onnx.defs.OpSchema, inputs: Sequence[Value]) -> None:
    """Refuses what JAX would quietly promote. Types are compared as the device holds them."""
    bound: dict[str, np.dtype] = {}
    for formal, value in _pair(schema.inputs, inputs):
        tensors, takes_sequences = _allowed_types(frozenset(formal.types))
        if value is None or (isinstance(value, list) and takes_sequences):
            continue
        if isinstance(value, list) or device_dtype(value.dtype) not in map(device_dtype, tensors):
            raise Error(f"its input {formal.name} cannot be {describe_value(value)}")
        dtype = device_dtype(value.dtype)
        if formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
            raise Error(f"its inputs must have one type, not {bound[formal.type_str]} and {dtype}")


class DeclaredTypes:
    """Remembers which traced tensors stand for 64-bit ones."""

    def __init__(self) -> None:
        self._wide: dict[int, tuple[Value, np.dtype]] = {}

    def declare(self, value: Value, dtype: np.dtype) -> None:
        for tensor in jax.tree.leaves(value):
            if not on_host(tensor) and dtype != tensor.dtype == device_dtype(dtype):
                self._wide[id(tensor)] = (tensor, dtype)

    def of(self, tensor: Value) -> np.dtype:
        return self._wide[id(tensor)][1] if id(tensor) in self._wide else tensor.dtype

    def propagate(
        self,
        schema: onnx.defs.OpSchema,
        attributes: dict[str, Any],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        bound = {
            formal.type_str: self.of(value)
            for formal, value in _pair(schema.inputs, inputs)
            if formal.is_homogeneous and hasattr(value, "dtype")
        }
        for formal, value in _pair(schema.outputs, outputs):
            allowed, _ = _allowed_types(frozenset(formal.types))
            if formal.type_str in bound:
                self.declare(value, bound[formal.type_str])
            elif len(allowed) == 1:
                self.declare(value, allowed[0])
            elif element_type := attributes.get("to") or attributes.get("dtype"):
                self.declare(value, numpy_dtype(element_type))
            elif schema.name == "ConstantOfShape" and "value" in attributes:
                self.declare(value, attributes["value"].dtype)


def _pair(formals: Sequence[Any], values: Sequence[Value]) -> list[tuple[Any, Value]]:
    """Each value with its formal parameter; the last one is variadic."""
    return [(formals[min(index, len(formals) - 1)], value) for index, value in enumerate(values)]


@functools.cache
def _allowed_types(names: frozenset[str]) -> tuple[tuple[np.dtype, ...], bool]:
    """The element types of the tensors among `names`, and whether there are sequences too."""
    tensors = tuple(
        numpy_dtype(number)
        for name, number in onnx.TensorProto.DataType.items()
        if {f"tensor({name.lower()})", f"optional(tensor({name.lower()}))"} & names
        and name != "STRING"
    )
    return tensors, any("seq(" in name for name in names)
