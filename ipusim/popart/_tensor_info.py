"""The types and shapes of tensors."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ipusim._graphcore.errors import popart_exception
from ipusim._operators.values import numpy_dtype
from ipusim.ir.errors import suggest


class DataType(enum.Enum):
    """The values are ONNX's."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8_143 = 18
    FLOAT8_152 = 20


_SPELLINGS = {"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE", "HALF": "FLOAT16"}


def data_type(given: Any) -> DataType:
    """From a `DataType`, its name or number, or a NumPy type."""
    try:
        if isinstance(given, str):
            return DataType[_SPELLINGS.get(given.upper(), given.upper())]
        if isinstance(given, DataType | int):
            return DataType(given)
        return DataType(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(given)))
    except (KeyError, TypeError, ValueError):
        advice = suggest(str(given), DataType.__members__)
        raise popart_exception(f"Unknown data type {given!r}. {advice}") from None


def to_numpy(given: Any) -> np.dtype:
    return numpy_dtype(data_type(given).value)


class TensorInfo:
    """`TensorInfo(dataType, shape)`, or `TensorInfo(array)`."""

    def __init__(self, dataType: Any, shape: Sequence[int] | None = None) -> None:
        if shape is None:
            if not hasattr(dataType, "shape") or isinstance(dataType, type):
                raise popart_exception("TensorInfo takes an array, or a data type and a shape.")
            dataType, shape = dataType.dtype, dataType.shape
        self._type = data_type(dataType)
        self._shape = [int(size) for size in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def dataType(self) -> DataType:
        return self._type

    def data_type(self) -> str:
        return self._type.name

    def data_type_lcase(self) -> str:
        return to_numpy(self._type).name

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * to_numpy(self._type).itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorInfo({self._type.name!r}, {self._shape})"


class InputShapeInfo:
    """The types of the inputs whose shapes a model leaves open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, tensorInfo: TensorInfo) -> None:
        self._infos[id] = tensorInfo

    def has(self, id: str) -> bool:
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        if id not in self._infos:
            raise popart_exception(f"InputShapeInfo has no {id!r}. {suggest(id, self._infos)}")
        return self._infos[id]


def getTensorInfo(array: np.ndarray) -> TensorInfo:
    return TensorInfo(array)
