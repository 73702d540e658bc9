"""Comparing the outputs of models."""

from typing import Any

import torch

from ipusim._graphcore.errors import BadType

__all__ = ["allclose"]


def allclose(ref: Any, other: Any) -> bool:
    """`torch.allclose` over nested tuples and lists. A different nesting is not close."""
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and torch.allclose(other, ref)
    if not isinstance(ref, tuple | list):
        raise BadType(f"allclose compares tensors, tuples and lists, not {type(ref).__name__}.")
    kind = tuple if isinstance(ref, tuple) else list
    return isinstance(other, kind) and len(ref) == len(other) and all(map(allclose, ref, other))
