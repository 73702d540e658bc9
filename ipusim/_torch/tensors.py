"""Tensors that hold JAX values, with PyTorch's views and writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import torch

from ipusim.ir.errors import Error

Array = jax.Array
_CPU = torch.device("cpu")


class Cell:
    """A value that can be overwritten. A view reads and writes through its parent."""

    def __init__(
        self,
        value: Array,
        parent: Cell | None = None,
        view: Callable[[Array], Array] = lambda x: x,
        put: Callable[[Array, Array], Array] = lambda old, new: new,
    ) -> None:
        self.root: Cell = parent.root if parent else self
        self.writes = 0  # to its storage, if it is the root
        self.depth = 0  # how many loops and branches it was made in
        self.is_known = False  # its tensors' `constant`s hold what its storage does
        self._value, self._parent, self._view, self._put = value, parent, view, put
        self._seen = self.root.writes

    def read(self) -> Array:
        if self._parent and self._seen != self.root.writes:
            return self._view(self._parent.read())
        return self._value

    def write(self, new: Array) -> None:
        if self._parent:
            self._parent.write(self._put(self._parent.read(), new))
        else:
            self._value = new
            self.writes += 1


class Traced(torch.Tensor):
    """It has the sizes, strides and type that the tensor would have, and no data.

    Attributes:
        meta: Its twin on the meta device, on which PyTorch works out the types of results.
        constant: Its twin on the CPU, if it is small and follows from constants.
        terms: For one integer, a sum from which slices learn their lengths.
    """

    cell: Cell
    meta: torch.Tensor
    constant: torch.Tensor | None
    terms: Any = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, cell: Cell, meta: torch.Tensor, constant: Any = None) -> Traced:
        self = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=_CPU
        )
        self.cell, self.meta, self.constant = cell, meta, constant
        return self

    @property
    def known(self) -> torch.Tensor | None:
        return self.constant if self.cell.root.is_known else None

    def become(self, view: Traced) -> None:
        """For ops such as `squeeze_`, which change only how a tensor is laid out."""
        with torch._C._DisableTorchDispatch():
            self.as_strided_(view.shape, view.stride(), view.storage_offset())
        self.cell, self.meta, self.constant = view.cell, view.meta, view.constant

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise Error(
            "This tensor was kept from the compilation of a model, and has no values. Return it "
            "from `forward` to read them."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"
