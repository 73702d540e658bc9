"""Ring buffers, in which a pipeline keeps a tensor of several micro-batches until it is needed."""

from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter
from ipusim.ir.graph import Purpose, Spec, Tensor, constant
from ipusim.ir.ports import Buffer

STASH_PREFIX, RESTORE_PREFIX = "stash/", "restore/"
_ZERO = constant(0, np.int32)


@dataclass(frozen=True)
class Stash:
    """On the tiles it is the tensor `ring`, whose present value `values` holds. Without a ring it
    lies in streaming memory."""

    name: str
    spec: Spec
    entries: int
    ring: Tensor | None

    def write(self, e: Emitter, values: dict[Tensor, Tensor], slot: Tensor, x: Tensor) -> None:
        if self.ring is None:
            e.emit("remote_store", [slot, x], buffer=self._buffer)
            return
        entry = e.reshape(x, (1, *x.shape))
        ring = e.op("dynamic_update", values[self.ring], entry, slot, *[_ZERO] * x.rank)
        ring.name, ring.purpose = f"{self.ring.name}.next", Purpose.STASH
        values[self.ring] = ring

    def read(self, e: Emitter, values: dict[Tensor, Tensor], slot: Tensor) -> Tensor:
        shape = self.spec.shape
        if self.ring is None:
            entry = e.op("remote_load", slot, buffer=self._buffer)
        else:
            starts = [slot, *[_ZERO] * len(shape)]
            entry = e.op("dynamic_slice", values[self.ring], *starts, sizes=(1, *shape))
        entry.name = RESTORE_PREFIX + self.name
        return e.reshape(entry, shape)

    @property
    def _buffer(self) -> Buffer:
        return Buffer(STASH_PREFIX + self.name, *self.spec, self.entries, "remote", scratch=True)


@dataclass
class Stashes:
    """Makes the stashes of one program."""

    remote: bool = False
    count: int = 0

    def new(self, x: Tensor, entries: int) -> Stash:
        name = f"{self.count}/{x.name}" if x.name else str(self.count)
        self.count += 1
        ring = Tensor((entries, *x.shape), x.dtype, STASH_PREFIX + name, purpose=Purpose.STASH)
        return Stash(name, x.spec, entries, None if self.remote and x.size > 1 else ring)
