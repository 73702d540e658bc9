"""What kind of device a program has, and the types that signatures use."""

from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ipusim._frontends.jax.platform.backend import IpuTargetType

__all__ = [
    "ArrayLike",
    "DType",
    "DTypeLike",
    "IpuDevice",
    "IpuTargetType",
    "NDArray",
    "Shape",
    "is_ipu_model",
]

IpuDevice = jax.Device
DType = np.dtype
Shape = Sequence[int]


def is_ipu_model(device: object) -> bool:
    """Whether it is an IPU device, and `jax_ipu_use_model` was set."""
    return getattr(device, "target_type", None) is IpuTargetType.IPU_MODEL
