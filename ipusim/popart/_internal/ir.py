"""The names of `popart._internal.ir` that PopXL programs use."""

from ipusim._graphcore.internals import Op, TensorType

__all__ = ["Op", "TensorType"]
