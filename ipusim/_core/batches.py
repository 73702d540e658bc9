"""How one global batch becomes the micro-batches of every step and replica."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ipusim._core.options import Options
from ipusim.ir.axes import other_axes
from ipusim.ir.editing import with_entry
from ipusim.ir.errors import Error
from ipusim.ir.graph import Shape


def samples_in(shapes: Iterable[Sequence[int]]) -> int | None:
    """The length of the leading axis, if all arrays but the scalars agree on it."""
    lengths = {shape[0] for shape in shapes if shape}
    return lengths.pop() if len(lengths) == 1 else None


@dataclass(frozen=True)
class BatchSplit:
    """Samples lie in the order step, micro-batch, replica."""

    steps: int
    micro_batches: int
    replicas: int

    @classmethod
    def of(cls, options: Options) -> "BatchSplit":
        return cls(options.device_iterations, options.accumulation, options.replicas)

    @property
    def parts_of_step(self) -> int:
        return self.micro_batches * self.replicas

    @property
    def parts(self) -> int:
        return self.steps * self.parts_of_step

    def micro_shape(self, name: str, x: Any, axis: int | None = 0) -> Any:
        """The shape of one micro-batch of an array. A scalar is shared by all."""
        shape = x.shape
        if shape and axis is not None:
            if shape[axis] % self.parts:
                raise Error(self._remainder_message(name, shape[axis]))
            shape = with_entry(shape, axis, shape[axis] // self.parts)
        if isinstance(x, jax.core.ShapedArray):  # which also says how it lies over a mesh
            return x.update(shape=shape)
        return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=getattr(x, "weak_type", False))

    def dealt(self, x: Any, axis: int) -> Any:
        """An array with its micro-batches along a new leading axis."""
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        x = x.reshape(*before, self.parts, length // self.parts, *after)
        return x.transpose(axis, *other_axes(x.ndim, (axis,)))

    def joined(self, x: Any, part: Shape, axis: int) -> Any:
        """The inverse of `dealt`, for micro-batches of the shape `part`."""
        x = x.reshape(self.parts, *part)
        x = x.transpose(*range(1, axis + 1), 0, *range(axis + 1, x.ndim))
        return x.reshape(with_entry(part, axis, self.parts * part[axis]))

    def _remainder_message(self, name: str, size: int) -> str:
        names = ("device_iterations", "accumulation", "replicas")
        counts = zip(names, (self.steps, self.micro_batches, self.replicas), strict=True)
        factors = " x ".join(f"{option} {count}" for option, count in counts if count > 1)
        below = size // self.parts * self.parts
        nearest = " or ".join(str(n) for n in (below, below + self.parts) if n)
        return (
            f"The batch does not divide: {name} has {size} samples, to be split by {factors} into "
            f"{self.parts} micro-batches, but {size} = {self.parts} x {size // self.parts} + "
            f"{size % self.parts}. Use a batch of {nearest}, or change those options."
        )
