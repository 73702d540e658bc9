"""What a golden program gives, and data that is the same in every version of NumPy and JAX."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ipusim


@dataclass(frozen=True)
class Result:
    report: ipusim.Report
    ir: str
    values: dict[str, Any] = field(default_factory=dict)  # pytrees of arrays, by name
    traced: bool = True  # JAX made some of the IR, so another version may make other ops


def wave(*shape, phase=0, scale=1.0, dtype=np.float32):
    """Irregular values between -scale and scale."""
    position = np.arange(math.prod(shape)).reshape(shape)
    return (scale * np.sin(0.37 * position**2 + position + phase + 0.5)).astype(dtype)


def indices(*shape, below):
    """Irregular integers, with repeats."""
    position = np.arange(math.prod(shape)).reshape(shape)
    return ((position**2 + position // 2 + 1) % below).astype(np.int32)
