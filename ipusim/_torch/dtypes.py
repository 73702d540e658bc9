"""Types and arrays, between PyTorch and NumPy."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from ipusim._operators.values import convert, device_dtype

_BITS: dict[int, Any] = {1: torch.uint8, 2: torch.int16}  # for the types that NumPy lacks


def _on_host(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def on_device(dtype: torch.dtype) -> np.dtype:
    return device_dtype(_on_host(dtype))


def in_torch(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def to_array(x: torch.Tensor, name: str) -> np.ndarray:
    """In the device's type. It may share the tensor's memory."""
    host, plain = _on_host(x.dtype), x.detach().cpu()
    if hasattr(ml_dtypes, host.name):
        return plain.view(_BITS[host.itemsize]).numpy().view(host)
    return convert(plain.numpy(), device_dtype(host), name)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """It shares the array's memory."""
    if hasattr(ml_dtypes, array.dtype.name):
        bits = array.view(_on_host(_BITS[array.dtype.itemsize]))
        return torch.from_numpy(bits).view(in_torch(array.dtype))
    return torch.from_numpy(array)
