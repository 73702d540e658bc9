"""Conversions of host data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim._graphcore.errors import BadState, BadType, BadValue
from ipusim.popxl import dtypes
from ipusim.popxl.fp8_utils import host_pow2scale_cast_from_fp8, host_pow2scale_cast_to_fp8

__all__ = [
    "downcast_np_dtypes",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
    "table_to_string",
    "to_numpy",
]

downcast_np_dtypes: dict[np.dtype, np.dtype] = {
    np.dtype(f"{name}64"): np.dtype(f"{name}32") for name in ("int", "uint", "float")
}


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """A C-ordered array from NumPy, torch or Python data.

    With no `dtype`, `downcast` narrows 64-bit types. The last two arguments are for float8.
    """
    if type(x).__module__.startswith("torch"):
        x = x.detach().cpu().numpy()
    dtype = None if dtype is None else dtypes.dtype.as_dtype(dtype)
    array = x if isinstance(x, np.memmap) else _as_array(x)
    if dtype is not None and dtype._is_float8:
        if array.dtype != dtype._host:
            array = _to_float8(array, dtype, log2_scale, nan_on_overflow)
    elif log2_scale is not None or nan_on_overflow is not None:
        raise BadState(f"log2_scale and nan_on_overflow are for float8 only, not for {dtype}.")
    narrow = downcast_np_dtypes.get(array.dtype, array.dtype) if downcast else array.dtype
    wanted = narrow if dtype is None else dtype._host
    if isinstance(x, np.memmap):
        if x.dtype != wanted or x.dtype in downcast_np_dtypes or not x.flags.c_contiguous:
            raise BadValue(
                "A memory-mapped array is used as it is, so it must be contiguous, of at most 32 "
                f"bits and of the type asked for ({wanted}). This one holds {x.dtype}."
            )
        return x.copy() if copy else x
    if array.dtype.kind == "V" and array.dtype != wanted:
        raise BadType(f"Convert float8 data to {wanted} with host_pow2scale_cast_from_fp8.")
    return np.array(array, wanted, order="C", copy=copy or None)


def _as_array(x: Any) -> np.ndarray:
    array = np.asarray(x)
    if array.dtype.kind not in "biufcV":
        raise BadValue(f"Expected numbers or an array of them, not {x!r}.")
    return array


def _to_float8(
    array: np.ndarray, dtype: dtypes.dtype, log2_scale: int | None, nan_on_overflow: bool | None
) -> np.ndarray:
    if array.dtype.kind != "f":
        raise BadType(f"Only float16, float32 and float64 convert to {dtype}, not {array.dtype}.")
    gives_nan = nan_on_overflow is None or nan_on_overflow
    return host_pow2scale_cast_to_fp8(array, dtype, log2_scale or 0, gives_nan)


def table_to_string(
    rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True
) -> str:
    """Rows as aligned text. With `header`, a rule follows the first."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [delimiter.join(map(str.ljust, row, widths)) for row in cells]
    if header and lines:
        lines.insert(1, "-" * len(lines[0]))
    return "\n".join(lines)


def _to_device(array: np.ndarray, name: str) -> np.ndarray:
    """Host data in the type that the IR holds it in."""
    device = dtypes.dtype.as_dtype(array)._device
    if array.dtype.kind == "V":
        return array.view(device)
    narrow = np.asarray(array, device)
    if array.dtype.kind in "iu" and device != array.dtype and not np.array_equal(narrow, array):
        raise BadValue(f"An IPU holds {name!r} as {device}, which its values do not fit.")
    return narrow


def _to_host(array: np.ndarray, dtype: dtypes.dtype) -> np.ndarray:
    return array.view(dtype._host) if dtype._is_float8 else np.asarray(array, dtype._host)
