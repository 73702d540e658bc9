"""Tensors that hold JAX values, with PyTorch's views and writes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax

from ipusim.ir.errors import Error

Array = jax.Array
_CPU = torch.device("cpu")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For PyTorch itself to run an op."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def with_gradient_of(old: Array, new: Array) -> Array:
    """A write that autograd does not see changes the values, and leaves the way back as it was."""
    if not jnp.issubdtype(old.dtype, jnp.inexact):
        return new
    return lax.stop_gradient(new) + jnp.where(jnp.isfinite(old), old - lax.stop_gradient(old), 0)


class _Link(NamedTuple):
    parent: Cell
    view: Callable[[Array], Array]
    put: Callable[[Array, Array], Array]  # from the parent's value and the view's, to the parent's
    is_detached: bool  # the two share their values, and each has its own way back


class Cell:
    """A value that can be overwritten. A view reads and writes through its parent."""

    def __init__(self, value: Array) -> None:
        self.writes = 0  # to its storage, if it is the root
        self.first_write = ""  # the line of the first of those
        self.depth = 0  # how many loops and branches it was made in
        self.is_known = False  # its tensors' `constant`s hold what its storage does
        self.is_kept = False  # it is a constant, whose tensor outlives `forward`
        self._value = value
        self._link: _Link | None = None
        self._views: list[Cell] = []
        self._seen = 0

    @property
    def root(self) -> Cell:
        return self._link.parent.root if self._link else self

    def viewed(self, value: Array, *how: Any) -> Cell:
        cell = Cell(value)
        cell._link, cell._seen = _Link(self, *how), self.root.writes
        self._views.append(cell)
        return cell

    def read(self) -> Array:
        if not self._link or self._seen == self.root.writes:
            return self._value
        fresh = self._link.view(self._link.parent.read())
        return with_gradient_of(self._value, fresh) if self._link.is_detached else fresh

    def write(self, new: Array) -> None:
        if not (link := self._link):
            self._value = new
            self.writes += 1
            return
        base = link.parent.read()
        changed = link.put(base, new)
        link.parent.write(with_gradient_of(base, changed) if link.is_detached else changed)
        if link.is_detached:
            self._value, self._seen = new, self.root.writes

    def leave_storage(self) -> None:
        """Its parent and its views go on with a twin, and no longer see its writes."""
        value, twin = self.read(), copy.copy(self)
        for view in self._views:
            assert view._link
            view._link = view._link._replace(parent=twin)
        if self._link:
            self._link.parent._views.append(twin)
            self._link.parent._views.remove(self)
        self.depth = self.root.depth
        self._value, self._link, self._views = value, None, []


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
        with torch.inference_mode(False):  # or `checkpoint` would refuse it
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
        with undisturbed():
            self.data = view
        self.cell, self.meta, self.constant = view.cell, view.meta, view.constant
        self.terms = None

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise Error(
            "This tensor was kept from the compilation of a model, and has no values. Return it "
            "from `forward` to read them."
        )

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"
