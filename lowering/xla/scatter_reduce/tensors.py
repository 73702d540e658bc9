"""The values of a scatter-reduce on whole tensors, through its matrix form."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipusim.ir.errors import Error
from ipusim.ir.graph import Shape
from ipusim.ir.ops.lookups import scatter_form
from ipusim.lowering.xla.scatter_reduce.rows import reduce_rows


class Matrices:
    """Moves operands to and from one matrix of rows and one table, groups end to end."""

    def __init__(self, src_shape: Shape, index_shape: Shape, axis: int, size: int) -> None:
        self.form = scatter_form(src_shape, index_shape, axis)
        self.size = size
        self.table_size = self.form.groups * size
        if self.table_size >= np.iinfo(np.int32).max:
            raise Error(
                f"scatter_reduce would write {self.form.groups} x {size} separately indexed slots, "
                "more than 32-bit indices reach. Use a smaller size, or split the data."
            )
        self._axis = axis

    def matrix(self, tensor: Any) -> Any:
        rows = self.form.groups * tensor.shape[self._axis]
        return tensor.transpose(self.form.order).reshape(rows, self.form.features)

    def slots(self, index: Any) -> Any:
        """Each row's place in the table, with NumPy if the index is a NumPy array."""
        xp = np if isinstance(index, np.ndarray) else jnp
        groups = self.form.groups
        index = index.transpose(self.form.order).reshape(groups, self.form.lookups)
        if index.dtype.itemsize < 4:
            index = index.astype(np.int32)
        slots = index.astype(np.int32)
        if groups > 1:
            slots = slots + xp.arange(groups, dtype=np.int32)[:, None] * self.size
        return xp.where((index >= 0) & (index < self.size), slots, self.table_size).reshape(-1)


def restored(x: jax.Array, shape: Sequence[int], order: Shape) -> jax.Array:
    """The tensor of `shape` that was transposed by `order`, and then reshaped, to give `x`."""
    return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def reduce_tensor(
    src: Any, index: Any, initial: Any = None, *, axis: int, size: int, reduction: str
) -> jax.Array:
    src = jnp.asarray(src)
    shape = (*src.shape[:axis], size, *src.shape[axis + 1 :])
    matrices = Matrices(src.shape, index.shape, axis, size)
    rows = matrices.matrix(src)
    if not matrices.table_size:
        return jnp.zeros(shape, src.dtype)
    start = None if initial is None else matrices.matrix(jnp.asarray(initial))
    table = reduce_rows(rows, matrices.slots(index), start, matrices.table_size, reduction)
    return restored(table, shape, matrices.form.order)
