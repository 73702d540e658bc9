"""PyTorch functions as the bodies of JAX's loops and branches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from jax import lax
from torch.utils import _pytree as pytree

from ipusim._torch.run import Run
from ipusim._torch.tensors import Array
from ipusim.ir.errors import Error

Tensors = list[torch.Tensor]


class Body:
    """A function from tensors to a tree of them, as one from arrays to a list.

    Attributes:
        dtypes: The types of its results, once it has run.
        structure: Their tree.
    """

    def __init__(self, run: Run, function: Callable[..., Any], inputs: Tensors) -> None:
        self._run, self._function, self.inputs = run, function, inputs
        self.dtypes: list[torch.dtype] = []
        self.structure: Any = None

    def __call__(self, values: Sequence[Array], trip: Any = 0) -> list[Array]:
        run = self._run
        with self._inside(trip):
            inputs = [
                run.wrap(value, x.dtype) for value, x in zip(values, self.inputs, strict=True)
            ]
            results, self.structure = pytree.tree_flatten(self._function(*inputs))
            if not all(isinstance(y, torch.Tensor) for y in results):
                raise Error(f"The loop or the branch at {run.where()} must return only tensors.")
            self.dtypes = [y.dtype for y in results]
            return list(map(run.read, results))

    @contextlib.contextmanager
    def _inside(self, trip: Any) -> Iterator[None]:
        run = self._run
        key, run.depth = run.key, run.depth + 1
        run.key = lambda: jax.random.fold_in(key(), trip)
        try:
            yield
        finally:
            run.key, run.depth = key, run.depth - 1


def branch(run: Run, condition: Any, first: Body, second: Body) -> Any:
    """The results of `first` if the condition holds, and otherwise of `second`."""
    if torch.as_tensor(condition).numel() != 1:
        raise Error(f"The condition at {run.where()} must be one value. Use torch.where.")

    def choose(flag: Array, xs: list[Array], ys: list[Array]) -> list[Array]:
        unlike = Error(f"The branches at {run.where()} must return the same shapes and types.")
        try:
            values = lax.cond(flag.reshape(()) != 0, lambda: first(xs), lambda: second(ys))
        except TypeError as error:
            if "branches must have" not in str(error) and "branch outputs" not in str(error):
                raise
            raise unlike from None
        if first.structure != second.structure:
            raise unlike
        return values

    results = run.apply(choose, torch.as_tensor(condition), first.inputs, second.inputs)
    typed = [y.to(dtype) for y, dtype in zip(results, first.dtypes, strict=True)]
    return pytree.tree_unflatten(typed, first.structure)
