"""Collectives, over replicas that lie on a device axis and a folded (vmap) axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipusim.ir.graph import is_float
from ipusim.ir.ops.exchange import ROUNDED_MEAN, Grouped, GroupReduction, Groups, Permute
from ipusim.ir.transforms.training.sums import sum_type
from ipusim.lowering.xla.rules import REDUCERS, Rule

DEVICE_AXIS = "ipusim_devices"
FOLD_AXIS = "ipusim_folded"
_NATIVE: dict[str, Callable[..., Any]] = {"add": lax.psum, "max": lax.pmax, "min": lax.pmin}


@dataclass(frozen=True)
class Replicas:
    """Replica `d * folded + f` is the f-th on device d."""

    devices: int = 1
    folded: int = 1
    has_groups: bool = False  # JAX's own grouped collectives will do: no transformation follows

    def rules(self) -> dict[str, Rule]:
        def each(function: Callable[[Any, Array], Array]) -> Rule:
            return lambda op, *operands: [function(op, jnp.asarray(x)) for x in operands]

        return {
            "replica_index": lambda op: self._index(),
            "all_reduce": each(self._all_reduce),
            "reduce_scatter": each(self._reduce_scatter),
            "all_gather": each(lambda op, x: self._gather(x, op.groups)),
            "all_to_all": each(self._all_to_all),
            "permute": each(self._permute),
        }

    def separated(self, x: Array) -> Array:
        """`x`, as a value that vmap takes to differ between replicas. XLA drops the choice."""
        return lax.select(lax.axis_index(FOLD_AXIS) == 0, x, x) if self.folded > 1 else x

    @property
    def _axes(self) -> list[str]:
        """The axes in use, innermost first."""
        sizes = {FOLD_AXIS: self.folded, DEVICE_AXIS: self.devices}
        return [axis for axis, size in sizes.items() if size > 1]

    def _index(self) -> Array:
        strides = {FOLD_AXIS: 1, DEVICE_AXIS: self.folded}
        return sum((lax.axis_index(axis) * strides[axis] for axis in self._axes), jnp.int32(0))

    def _own(self, table: Sequence[Any] | np.ndarray) -> Array:
        """This replica's entry of a table with one for each."""
        return jnp.asarray(table)[self._index()]

    def _places(self, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
        """The group of each replica, and its rank there."""
        return np.divmod(np.argsort(np.ravel(groups)), len(groups[0]))

    def _everyone(self, x: Array) -> Array:
        gathered = x
        for axis in self._axes:
            gathered = lax.all_gather(gathered, axis)
        return gathered.reshape(self.devices * self.folded, *x.shape)

    def _gather(self, x: Array, groups: Groups) -> Array:
        if self.has_groups:
            return lax.all_gather(x, DEVICE_AXIS, axis_index_groups=groups)
        if _is_everyone(groups):
            return self._everyone(x)
        # JAX has no grouped collective under vmap, so gather from all and choose.
        by_group = self._everyone(x)[np.array(groups)]
        return by_group[0] if len(groups) == 1 else by_group[self._own(self._places(groups)[0])]

    def _all_reduce(self, op: GroupReduction, x: Array) -> Array:
        groups, combine = op.groups, op.op
        if combine == ROUNDED_MEAN:
            return self._rounded_mean(x, groups)
        dtype = x.dtype
        x = x.astype(sum_type(dtype))  # narrow floats are rounded once, at the end
        if combine == "square_add":
            x = lax.square(x)
        total = self._reduce(x, "add" if combine in ("mean", "square_add") else combine, groups)
        if combine == "mean":
            total = lax.div(total, jnp.asarray(len(groups[0]), x.dtype))
        return total.astype(dtype)

    def _rounded_mean(self, x: Array, groups: Groups) -> Array:
        """Quotients and remainders are summed apart, so that nothing overflows."""
        count, wide = len(groups[0]), x.astype(np.int32) if x.dtype.itemsize < 4 else x
        whole, left = (self._reduce(part, "add", groups) for part in jnp.divmod(wide, count))
        mean, left = whole + left // count, left % count
        return (mean + (2 * left + mean % 2 > count)).astype(x.dtype)

    def _reduce(self, x: Array, combine: str, groups: Groups) -> Array:
        if x.dtype == bool:
            combine = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(combine, combine)
        if len(groups) == 1 and combine in _NATIVE:
            for axis in self._axes:
                x = _NATIVE[combine](x, axis)
            return x
        if self.has_groups and combine in _NATIVE:
            return _NATIVE[combine](x, DEVICE_AXIS, axis_index_groups=groups)
        totals = REDUCERS[combine](self._everyone(x)[np.array(groups)], (1,))
        return totals[self._own(self._places(groups)[0])]

    def _reduce_scatter(self, op: GroupReduction, x: Array) -> Array:
        groups = op.groups
        is_plain_sum = op.op == "add" and is_float(x.dtype) and sum_type(x.dtype) == x.dtype
        if is_plain_sum and _is_everyone(groups) and len(self._axes) == 1:
            rows = _in_parts(x, len(groups[0]))
            return lax.psum_scatter(rows, self._axes[0])
        parts = _in_parts(self._all_reduce(op, x), len(groups[0]))
        return parts[self._own(self._places(groups)[1])]

    def _all_to_all(self, op: Grouped, x: Array) -> Array:
        groups = op.groups
        if self.has_groups:
            return lax.all_to_all(x, DEVICE_AXIS, 0, 0, axis_index_groups=groups, tiled=True)
        group, rank = self._places(groups)
        return self._everyone(x)[self._own(np.array(groups)[group]), self._own(rank)]

    def _permute(self, op: Permute, x: Array) -> Array:
        if self.has_groups:
            return lax.ppermute(x, DEVICE_AXIS, op.pairs)
        sources = np.full(self.devices * self.folded, -1)
        for source, destination in op.pairs:
            sources[destination] = source
        sender = self._own(sources)
        return jnp.where(sender >= 0, self._everyone(x)[sender], jnp.zeros_like(x))


def _is_everyone(groups: Groups) -> bool:
    return groups == (tuple(range(len(groups[0]))),)


def _in_parts(x: Array, count: int) -> Array:
    flat = jnp.pad(x.ravel(), (0, -x.size % count)) if x.size % count else x
    return flat.reshape(count, -(-x.size // count))
