"""Works out, in NumPy, what depends on constants alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Op, Tensor, constant
from ipusim.ir.ops.control import Branch
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program

MAX_FOLDED_BYTES = 2**24  # a larger result is left to the run


@dataclass(frozen=True)
class FoldConstants(Pass):
    """Broadcasts stay as they are: a constant takes tile memory for the whole run."""

    follows = ("Autodiff",)  # simplifying would bypass tensors whose gradient is asked for

    def run(self, program: Program) -> None:
        with np.errstate(all="ignore"):
            for graph in program.graphs():
                rewrite(graph, _fold)


def _fold(e: Emitter, op: Op) -> Sequence[Tensor] | None:
    if isinstance(op, Branch) and op.inputs[0].is_constant:
        which = int(np.asarray(op.inputs[0].data))
        return e.inline(op.branches[min(max(which, 0), len(op.branches) - 1)], op.arguments)
    if len(op.outputs) != 1 or not all(map(attrgetter("is_constant"), op.inputs)):
        return None
    result = op.output
    grows = result.size > sum(tensor.size for tensor in op.inputs)
    if grows or result.nbytes > MAX_FOLDED_BYTES:
        return None
    if any(tensor.dtype.kind not in "biuf" for tensor in (*op.inputs, result)):
        return None
    value = op.fold(*(tensor.data for tensor in op.inputs))
    # What an overflow gives depends on the numerics that the program runs with.
    if value is None or not np.isfinite(value).all():
        return None
    return [constant(np.asarray(value).astype(result.dtype, copy=False))]
