"""Keeps channels last between the convolutions of a channels-first network.

Each convolution runs channels-last anyway. If the ops between two of them do so too, the
transposes on either side meet and cancel. This is for the host alone: reports never see it.
"""

from collections.abc import Sequence

import numpy as np

from ipusim.ir.editing import Emitter, clone_program, rewrite
from ipusim.ir.graph import Graph, Op, Tensor
from ipusim.ir.ops import Family, family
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


def with_channels_last(program: Program) -> Program:
    """The program itself, or a copy that gives the same values sooner."""
    if not any(map(_is_channels_first, program.ops())):
        return program
    program = clone_program(program)
    for graph in program.graphs():
        rewrite(graph, _inline)
        _move_channels(graph)
    return program


def _is_channels_first(op: Op) -> bool:
    return op.kind == "conv" and op.attrs["out_spec"] == tuple(range(max(op.output.rank, 3)))


def _inline(e: Emitter, op: Op) -> Sequence[Tensor] | None:
    is_plain_call = op.kind == "call" and not op.attrs["derivative"]
    return e.inline(op.attrs["body"], op.inputs) if is_plain_call else None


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
        elif op.kind == "reduce":
            kept = [axis for axis in order if axis not in attrs["axes"]]
            attrs["axes"] = tuple(sorted(place[axis] for axis in attrs["axes"]))
            reduced = e.op("reduce", *operands(), **attrs)
            return [e.op("transpose", reduced, permutation=tuple(np.argsort(kept).tolist()))]
        elif op.kind in _BY_AXIS or family(op.kind) is Family.ELEMENTWISE:
            for key in _BY_AXIS.get(op.kind, ()):
                attrs[key] = tuple(attrs[key][axis] for axis in order)
            if op.kind == "concat":
                attrs["axis"] = place[attrs["axis"]]
            result = e.op(op.kind, *operands(), **attrs)
        else:
            return None
        restored = e.op("transpose", result, permutation=tuple(place))
        moved[restored] = result
        return [restored]

    rewrite(graph, move)
    prune(graph)
