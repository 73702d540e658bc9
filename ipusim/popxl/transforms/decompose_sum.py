"""Sums of many operands, as adds."""

from ipusim._graphcore.errors import BadType
from ipusim.popxl.graph import Graph

__all__ = ["decompose_sum"]


def decompose_sum(graph: Graph) -> Graph:
    """Return `graph`, which is in that form already.

    Only gradients are summed from many operands, and `autodiff` adds each as it appears.
    """
    if not isinstance(graph, Graph):
        raise BadType(f"decompose_sum takes a Graph, not {graph!r}.")
    return graph
