"""Keeps channels last between the convolutions of a channels-first network.

Each convolution runs channels-last anyway. If the ops between two of them do so too, the
transposes on either side meet and cancel.
"""

from dataclasses import dataclass

import numpy as np

from ipusim.ir.editing import Emitter, rewrite
from ipusim.ir.graph import Graph, Op, Tensor, Trait
from ipusim.ir.ops.compute import Conv, Reduction
from ipusim.ir.ops.movement import Concat
from ipusim.ir.passes import Pass
from ipusim.ir.program import Program
from ipusim.ir.transforms.simplify.prune import prune

# The attributes that have one entry for each axis.
_BY_AXIS = {
    "pool": ("window", "strides", "padding", "input_dilation", "window_dilation"),
    "pool_grad": ("window", "strides", "padding"),
    "pad": ("padding",),
    "slice": ("starts", "stops", "steps"),
    "concat": (),
}


@dataclass(frozen=True)
class ChannelsLast(Pass):
    follows = ("InlineCalls",)

    @staticmethod
    def pays_off(program: Program) -> bool:
        return any(map(_is_channels_first, program.ops()))

    def run(self, program: Program) -> None:
        for graph in program.graphs():
            _move_channels(graph)


def _is_channels_first(op: Op) -> bool:
    return isinstance(op, Conv) and op.out_spec == tuple(range(max(op.output.rank, 3)))


def _move_channels(graph: Graph) -> None:
    moved: dict[Tensor, Tensor] = {}  # of each tensor that is made channels-last, that form

    def move(e: Emitter, op: Op) -> list[Tensor] | None:
        is_conv = _is_channels_first(op)
        if not is_conv and not any(x in moved for x in op.inputs):
            return None
        rank = max(x.rank for x in op.inputs)
        order = (0, *range(2, rank), 1)
        place = np.argsort(order).tolist()

        def operands() -> list[Tensor]:
            return [
                moved.get(x) or e.op("transpose", x, permutation=order) if x.rank else x
                for x in op.inputs
            ]

        attrs = dict(op.attrs)
        if is_conv:
            result = e.op("conv", *op.inputs, **{**attrs, "out_spec": tuple(place)})
        elif isinstance(op, Reduction):
            kept = [axis for axis in order if axis not in op.axes]
            attrs.update(axes=tuple(sorted(place[axis] for axis in op.axes)))
            reduced = e.op("reduce", *operands(), **attrs)
            return [e.op("transpose", reduced, permutation=tuple(np.argsort(kept).tolist()))]
        elif op.kind in _BY_AXIS or op.has(Trait.ELEMENTWISE):
            for key in _BY_AXIS.get(op.kind, ()):
                attrs[key] = tuple(attrs[key][axis] for axis in order)
            if isinstance(op, Concat):
                attrs.update(axis=place[op.axis])
            result = e.op(op.kind, *operands(), **attrs)
        else:
            return None
        restored = e.op("transpose", result, permutation=tuple(place))
        moved[restored] = result
        return [restored]

    rewrite(graph, move)
    prune(graph)
