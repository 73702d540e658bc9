"""The element types of tensors."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np

from ipusim._graphcore.errors import BadType, BadValue
from ipusim.ir.errors import suggest
from ipusim.ir.ops.numerics import FP8_FORMATS

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_BY_NUMPY: dict[np.dtype, dtype] = {}
_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}


class dtype:
    """An element type. The instances are the singletons of this module."""

    name: str
    is_int: builtins.bool
    is_floating_point: builtins.bool
    is_signed: builtins.bool
    is_complex: builtins.bool
    _host: np.dtype
    _device: np.dtype  # what the IR holds: an IPU has no 64-bit types

    def __init__(self) -> None:
        raise BadType("A dtype cannot be constructed. Use one such as popxl.float32.")

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """The dtype for a name, a Python, NumPy or torch type, or anything with a `dtype`."""
        if isinstance(type_value, dtype):
            return type_value
        if isinstance(type_value, str):
            return cls.from_name(type_value)
        if type(type_value).__module__ == "torch" and not hasattr(type_value, "dtype"):
            return cls.from_name(str(type_value).removeprefix("torch."))
        if type_value is builtins.float:
            return float32
        if isinstance(type_value, builtins.bool):
            return bool
        if isinstance(type_value, type | np.dtype):
            if np.dtype(type_value) in _BY_NUMPY:
                return _BY_NUMPY[np.dtype(type_value)]
        elif hasattr(type_value, "dtype"):
            return cls.as_dtype(type_value.dtype)
        raise BadValue(f"There is no popxl.dtype for {type_value!r}.")

    @classmethod
    def from_name(cls, name: str) -> dtype:
        if _ALIASES.get(name, name) not in _BY_NAME:
            raise BadValue(f"There is no popxl.dtype named {name!r}. {suggest(name, _BY_NAME)}")
        return _BY_NAME[_ALIASES.get(name, name)]

    def as_numpy(self) -> Any:
        return self._host if self._is_float8 else self._host.type

    def as_torch(self) -> Any:
        if not self._is_in_torch:
            raise BadType(f"torch has no counterpart of {self}.")
        import torch

        return getattr(torch, self.name)

    @property
    def _is_in_torch(self) -> builtins.bool:
        return not self._is_float8 and self not in (uint16, uint32, uint64)

    @property
    def _is_float8(self) -> builtins.bool:
        return self._host.kind == "V"

    def __reduce__(self) -> str:
        return self.name  # copies are the singleton itself

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"


def _define(name: str, device: Any = None, host: Any = None) -> dtype:
    new = object.__new__(dtype)
    new.name, new._host, new._device = name, np.dtype(host or name), np.dtype(device or name)
    kind = new._host.kind
    new.is_int, new.is_floating_point = kind in "iu", kind in "fV"
    new.is_signed, new.is_complex = kind in "ifVc", kind == "c"
    _BY_NAME[name] = _BY_NUMPY[new._host] = _BY_NUMPY[np.dtype(device if host else name)] = new
    return new


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64", "int32")
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64", "uint32")
float8_143 = _define("float8_143", FP8_FORMATS["143"], np_dtype_float8_143)
float8_152 = _define("float8_152", FP8_FORMATS["152"], np_dtype_float8_152)
float16 = half = _define("float16")
float32 = float = _define("float32")
float64 = double = _define("float64", "float32")
complex64 = _define("complex64")
complex128 = _define("complex128", "complex64")

_NP_TO_POPXL = {each._host: each for each in _BY_NAME.values()}


def __getattr__(name: str) -> Any:
    """The SDK's table of torch's types, which must not import torch until it is asked for."""
    if name != "_PT_TO_POPXL":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return {each.as_torch(): each for each in _BY_NAME.values() if each._is_in_torch}


__all__ = ["dtype", "np_dtype_float8_143", "np_dtype_float8_152", *_BY_NAME, *_ALIASES]
