"""What can be told about tensors by looking through views."""

import numpy as np

from ipusim.ir.graph import Graph, Op, Tensor, Trait

_VIEW = Trait.VIEW


def is_view(op: Op) -> bool:
    return _VIEW in op.traits


def view_bases(graph: Graph) -> dict[Tensor, Tensor]:
    """For the result of each view, the tensor whose buffer holds it."""
    bases: dict[Tensor, Tensor] = {}
    for op in filter(is_view, graph.ops):
        bases[op.output] = bases.get(op.inputs[0], op.inputs[0])
    return bases


def zero_tensors(graph: Graph) -> set[Tensor]:
    """The constants that a graph reads which are all zeros, and the views of them."""
    constants = {tensor for op in graph.ops for tensor in op.inputs if tensor.is_constant}
    zeros = {x for x in constants if x.data is not None and _is_zero(x.data)}
    return zeros | {view for view, base in view_bases(graph).items() if base in zeros}


def _is_zero(data: np.ndarray) -> bool:
    # The first element settles it for weights, which may be large.
    return not data.flat[:1].any() and not data.any()
