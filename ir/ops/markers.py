"""The markers with which a front end asks for a training step. Passes replace them."""

from collections.abc import Sequence

import numpy as np

from ipusim.ir.graph import Op, Spec, Tensor, Trait, is_float
from ipusim.ir.ops.registry import define, require


@define("gradient", Trait.MARKER)
class Gradient(Op):
    """The gradients of a loss, times a seed. Where there is no path to the loss they are zero."""

    required: tuple[int, ...] = ()  # the positions at which that is an error instead

    @property
    def wrt(self) -> list[Tensor]:
        return self.inputs[2:]

    def infer(self, loss: Spec, seed: Spec, *wrt: Spec) -> Sequence[Spec]:
        require(
            is_float(loss.dtype) and seed == loss, "the loss and its seed must be floats, alike"
        )
        return wrt


@define("accumulate", Trait.MARKER)
class Accumulate(Op):
    """The sum of a tensor over the micro-batches of a step, for the update section to read."""

    dtype: np.dtype | None = None

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype if self.dtype is None else np.dtype(self.dtype))


@define("micro_batch_index", Trait.MARKER)
class MicroBatchIndex(Op):
    def infer(self) -> Spec:
        return Spec((), np.dtype(np.int32))
