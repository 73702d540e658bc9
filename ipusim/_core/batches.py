"""How one global batch becomes the micro-batches of every step and replica."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from ipusim._core.options import Options
from ipusim.ir.errors import Error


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
    def parts(self) -> int:
        return self.steps * self.micro_batches * self.replicas

    def micro_shapes(self, leaves: Mapping[str, Any]) -> list[jax.ShapeDtypeStruct]:
        """The shape of one micro-batch of each named array. A scalar is shared by all."""
        shapes = []
        for name, x in leaves.items():
            if x.shape and x.shape[0] % self.parts:
                raise Error(self._remainder_message(name, x.shape[0]))
            shape = x.shape and (x.shape[0] // self.parts, *x.shape[1:])
            weak = getattr(x, "weak_type", False)
            shapes.append(jax.ShapeDtypeStruct(shape, x.dtype, weak_type=weak))
        return shapes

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
